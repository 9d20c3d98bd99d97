"""Checks and times the steps that gpu_programs.py wrote. It needs JAX, and no TensorFlow.

python benchmarks/gpu_time.py DIR [--torch] [--fusions 10]
"""

import argparse
import gzip
import json
import os
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.

import jax
import jax.extend
import numpy as np
from gpu_inputs import draw

jax.config.update("jax_enable_x64", True)  # For step counters.
# In bfloat16, or after one rounding tie, a deep network with random weights goes its own way.
LOSS_TOLERANCE = {"float32": 0.01, "mixed_bfloat16": 0.1, "tfmot": 0.1, "qat": 0.1}
_SIZES = {"f32": 4, "s32": 4, "bf16": 2, "s16": 2, "f16": 2, "pred": 1, "s8": 1, "u8": 1, "f64": 8}


def loaded(program: dict) -> tuple[object, Callable[[], list]]:
    backend = jax.extend.backend.get_backend()
    # Every step starts from the same inputs, so none may be overwritten.
    text = re.sub(
        r"mhlo\.input_output_alias = \[.*?\}\]", "mhlo.input_output_alias = []", program["text"]
    )
    executable = backend.compile_and_load(text, backend.devices()[:1])
    inputs = list(map(jax.device_put, draw(program["inputs"])))
    return executable, lambda: jax.block_until_ready(executable.execute(inputs))


def bandwidth() -> float:
    block, double = jax.numpy.ones(2**26, np.float32), jax.jit(lambda x: 2 * x)
    return (
        2
        * block.nbytes
        / min(seconds_of(lambda: double(block).block_until_ready()) for _ in range(9))
    )


def seconds_of(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def traffic(executable: object) -> Counter:
    """The bytes that each kind of fusion or library call reads and writes."""
    entry = executable.hlo_modules()[0].to_string().rpartition("\nENTRY")[2]
    sizes, moved = {}, Counter()
    for name, shapes, op, operands in re.findall(r"%?([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)", entry):
        arrays = re.findall(r"(\w+)\[([\d,]*)\]", shapes)
        sizes[name] = sum(
            _SIZES.get(t, 4) * np.prod([int(n) for n in d.split(",") if n]) for t, d in arrays
        )
        if op in ("fusion", "custom-call", "convolution", "dot", "copy", "transpose", "convert"):
            read = sum(sizes.get(one, 0) for one in re.findall(r"%([\w.-]+)", operands))
            moved[re.sub(r"[.\d]+$", "", name)] += sizes[name] + read
    return moved


def compare(name: str, programs: list[dict], arguments: argparse.Namespace) -> None:
    steps, memory, executables = {}, {}, {}
    for program in programs:
        method = program["method"]
        if check := program.get("check"):
            loss, expected = float(loaded(check)[1]()[0]), check["loss"]
            print(f"{name}, {method}: loss {loss:.4f}, and {expected:.4f} in TensorFlow")
            assert abs(loss - expected) <= LOSS_TOLERANCE[method] * expected
        executables[method], steps[method] = loaded(program["timed"])
        assert np.isfinite(steps[method]()[0])
        memory[method] = executables[method].get_compiled_memory_stats().temp_size_in_bytes
    if arguments.torch:
        import gpu_torch

        for method, step in gpu_torch.steps(
            name, programs[0]["batch"], programs[0]["size"]
        ).items():
            steps[method], memory[method] = step, gpu_torch.added_memory(step)
    times = defaultdict(list)
    for _ in range(arguments.turns):
        for method, step in steps.items():
            times[method].append(seconds_of(step))
    medians = {method: statistics.median(some) for method, some in times.items()}
    print(f"\n| {name} | ms per step | qat is faster by | Working memory, MB |\n|---|---|---|---|")
    for method, seconds in medians.items():
        ratio = seconds / medians.get("qat", np.nan)
        print(f"| {method} | {1000 * seconds:.1f} | {ratio:.2f}x | {memory[method] / 1e6:.0f} |")
    for program in (program for program in programs if "least_bytes" in program):
        print(f"| Bandwidth floor | {1000 * program['least_bytes'] / bandwidth():.1f} | | |\n")
        moved = traffic(executables["qat"])
        print(f"qat moves {moved.total() / program['least_bytes']:.1f} times the floor's bytes:")
        for kind, count in moved.most_common(arguments.fusions):
            print(f"  {count / moved.total():4.0%} {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torch", action="store_true", help="also time PyTorch's steps")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--fusions", type=int, default=8, help="how many kinds to list")
    arguments, by_model = parser.parse_args(), defaultdict(list)
    print(jax.devices()[0].device_kind)
    for path in sorted(arguments.folder.glob("*.json.gz")):
        program = json.loads(gzip.decompress(path.read_bytes()))
        by_model[program["model"]].append(program)
    for name, programs in by_model.items():
        compare(name, programs, arguments)


if __name__ == "__main__":
    main()
