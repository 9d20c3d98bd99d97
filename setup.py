"""Builds the native op. A failed build leaves a working package on the portable backend."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("qat/kernels/cc")


class BuildNativeOp(build_ext):
    """Compiles a TensorFlow op library, not a Python module, for the TensorFlow at hand."""

    def get_ext_filename(self, fullname: str) -> str:
        """The name carries the TensorFlow version, so no other version ever loads the file."""
        from importlib.metadata import version

        return os.path.join(*fullname.split(".")) + f"-tensorflow-{version('tensorflow')}.so"

    def build_extension(self, ext: Extension) -> None:
        import tensorflow as tf

        external = Path(tf.sysconfig.get_include()) / "external"
        headers = [external.parent, external / "onednn_async/include", external / "highway"]
        ext.extra_compile_args = [
            *(flag for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")),
            *(f"-isystem{folder}" for folder in headers),
            f"-iquote{SOURCES}",
            *("-std=c++17", "-O3", "-g0", "-DNDEBUG", "-fvisibility=hidden"),
            "-ffp-contract=off",  # Scalar arithmetic must round as the portable version's does.
        ]
        ext.extra_link_args = [*tf.sysconfig.get_link_flags(), "-Wl,--no-undefined"]
        compile_all = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_all([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extension(ext)


native_op = Extension(
    "qat.kernels.native_ops",
    sources=sorted(map(str, SOURCES.glob("*.cc"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    language="c++",
    optional=True,
)
supported = (platform.system(), platform.machine()) == ("Linux", "x86_64")
setup(ext_modules=[native_op] if supported else [], cmdclass={"build_ext": BuildNativeOp})
