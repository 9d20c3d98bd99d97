"""Times training steps in float32, with tfmot and with qat, and their first step and memory.

    python benchmarks/step_time.py [--models MobileNetV2,ResNet50:2:97] [--chart FILE.svg]

A model is NAME or NAME:BATCH:SIZE. SSDLite and DeepLab in TF1 sessions are tf1_step_time.py's.
"""

import functools
import importlib
import statistics

import floor
import zoo
from absl import app, flags
from interleave import Clock, Contender, Result, print_table, race

QAT_OPTIONS = {
    "qat": {},
    "portable": {"backend": "portable"},
    "delay": {"delay": 10**9},
    "frozen": {"freeze_bn_delay": 0},
    "per-tensor": {"per_channel": False},
    "w4a4": {"weight_bits": 4, "activation_bits": 4},
    "w4a4-averaged": {"weight_bits": 4, "activation_bits": 4, "learn_ranges": False},
}
MODELS = flags.DEFINE_list("models", list(zoo.DEFAULTS), "Keras applications, or zoo.py's.")
METHODS = flags.DEFINE_list(
    "methods",
    "float32,float32+onednn,tfmot,qat",
    f"Also mixed_bfloat16 and {', '.join(QAT_OPTIONS)}. Add +avx2 to limit one to AVX2.",
)
INTERFACES = flags.DEFINE_list("interfaces", "fit", "Also keras3, tape, replicas and evaluate.")
TURNS = flags.DEFINE_integer("turns", 4, "How many turns each method gets.")
CHART = flags.DEFINE_string("chart", None, "Draws the ratios to float32 there, with matplotlib.")
ENVIRONMENTS = {
    "onednn": {"TF_ENABLE_ONEDNN_OPTS": "1"},  # TensorFlow turns it on by itself only on some CPUs.
    "avx2": {"QAT_MAX_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"},
}


def tape_loop(model, optimizer, loss, data, clock: Clock) -> None:
    import tensorflow as tf

    @tf.function
    def step(images, labels):
        with tf.GradientTape() as tape:
            value = loss(labels, model(images, training=True))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(value, weights), weights, strict=True))
        return value

    for batch in data:
        step(*batch).numpy()
        clock.tick()


def train(model_spec: str, interface: str, method: str, clock: Clock) -> None:
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")  # Keras complains about the waiting callback.
    if method == "tfmot":
        import tensorflow_model_optimization as tfmot
    keras = importlib.import_module("keras" if interface == "keras3" else "tf_keras")
    import qat.api

    strategy = tf.distribute.get_strategy()
    if interface == "replicas":
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    name, *sizes = model_spec.split(":")
    batch, size = map(int, sizes or zoo.DEFAULTS[name])
    if method == "mixed_bfloat16":
        keras.mixed_precision.set_global_policy(method)
    with strategy.scope():
        model = zoo.build(keras, name, size)
        images = tf.random.uniform((batch, *model.input_shape[1:]), -1, 1)
        labels = tf.random.uniform((batch, *model.output_shape[1:-1]), 0, 3, tf.int32)
        clock.start()
        if method == "tfmot":
            model = tfmot.quantization.keras.quantize_model(model)
        elif method in QAT_OPTIONS:
            model = qat.quantize_model(model, **QAT_OPTIONS[method])
        optimizer, loss = (
            keras.optimizers.SGD(1e-4, 0.9),
            keras.losses.SparseCategoricalCrossentropy(),
        )
        model.compile(optimizer, loss)
    if method == "qat":
        clock.extra = lambda: floor.work(model, batch)

    class Tick(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            clock.tick()

        on_test_batch_end = on_train_batch_end

    data = tf.data.Dataset.from_tensors((images, labels)).repeat()
    if interface == "tape":
        tape_loop(model, optimizer, loss, data, clock)
    elif interface == "evaluate":
        if method in QAT_OPTIONS:
            qat.calibrate(model, images)
        model.evaluate(data, steps=10**6, verbose=0, callbacks=[Tick()])
    else:
        model.fit(data, steps_per_epoch=10**6, verbose=0, callbacks=[Tick()])


def draw(ratios: dict[str, dict[str, float]], path: str) -> None:
    from matplotlib import pyplot, rc

    rc("svg", fonttype="none", hashsalt="qat")
    methods = list(dict.fromkeys(method for row in ratios.values() for method in row))
    figure, axes = pyplot.subplots(figsize=(7, 1 + 0.5 * len(ratios)), layout="constrained")
    for index, method in enumerate(methods):
        places = {
            at + 0.8 * (index + 0.5) / len(methods) - 0.4: row[method]
            for at, row in enumerate(ratios.values())
            if method in row
        }
        gains = [ratio - 1 for ratio in places.values()]
        bars = axes.barh(list(places), gains, 0.8 / len(methods), left=1, label=method)
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in places.values()], fontsize=7, padding=2)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], map(str, ticks))
    axes.minorticks_off()
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Steps per second, relative to float32")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(_: list[str]) -> None:
    ratios = {}
    for model in MODELS.value:
        for interface in INTERFACES.value:
            contenders = {}
            for label in METHODS.value:
                method, *switches = label.split("+")
                environment = {k: v for name in switches for k, v in ENVIRONMENTS[name].items()}
                contenders[label] = Contender(
                    functools.partial(train, model, interface, method), environment
                )
            title = model if interface == "fit" else f"{model}, {interface}"
            print_table(title, results := race(contenders, TURNS.value))
            times = {name: one.median for name, one in results.items() if isinstance(one, Result)}
            if "qat" in times and interface != "evaluate":
                print(f"| floor | {1000 * floor.seconds(*results['qat'].extra):.1f} | | | | |")
            if base := times.pop("float32", None):
                ratios[title] = {name: base / seconds for name, seconds in times.items()}
    if gains := [row["qat"] for row in ratios.values() if "qat" in row]:
        print(f"\nFaster than float32 by {statistics.geometric_mean(gains):.2f}x (geometric mean)")
        print("Peaks: {:.0f} GFLOP/s, {:.0f} GB/s".format(*(peak / 1e9 for peak in floor.peaks())))
    if CHART.value:
        draw(ratios, CHART.value)


if __name__ == "__main__":
    app.run(main)
