"""The Keras models that the speed benchmarks train, for either Keras version."""

CLASSES = 1000
# With each one's batch size and the side of its images.
DEFAULTS = {
    "MobileNet": (32, 128),
    "MobileNetV2": (16, 224),
    "MobileNetV3Large": (12, 192),
    "EfficientNetB0": (8, 160),
    "ResNet50": (8, 224),
    "ResNeXt": (8, 64),
    "InceptionV3": (5, 139),
    "DenseNet121": (4, 128),
    "UNet": (3, 112),
    "ViT": (16, 64),
    "KeywordSpotter": (100, 49),
}


def _block(layers, x, channels, size=1, stride=1, groups=1, activation="relu"):
    if groups == channels:
        x = layers.DepthwiseConv2D(size, stride, "same", use_bias=False)(x)
    else:
        x = layers.Conv2D(channels, size, stride, "same", groups=groups, use_bias=False)(x)
    x = layers.BatchNormalization()(x)
    return layers.ReLU(6.0 if activation == "relu6" else None)(x) if activation else x


def _classified(layers, x):
    return layers.Dense(CLASSES, "softmax")(layers.GlobalAveragePooling2D()(x))


def resnext(layers, x):
    """ResNeXt-26, 32x4d."""
    x = layers.MaxPool2D(3, 2, "same")(_block(layers, x, 64, 7, 2))
    for stage in range(4):
        for first in (True, False):
            width, stride = 128 * 2**stage, 2 if first and stage else 1
            y = _block(layers, _block(layers, x, width), width, 3, stride, groups=32)
            y = _block(layers, y, 2 * width, activation=None)
            x = _block(layers, x, 2 * width, 1, stride, activation=None) if first else x
            x = layers.ReLU()(layers.Add()([x, y]))
    return _classified(layers, x)


def unet(layers, x):
    """With odd channel counts."""
    skips = []
    for width in (19, 38, 75):
        skips.append(_block(layers, _block(layers, x, width, 3), width, 3))
        x = layers.MaxPool2D()(skips[-1])
    x = _block(layers, x, 150, 3)
    for skip in reversed(skips):
        width = skip.shape[-1]
        x = layers.Concatenate()([skip, layers.Conv2DTranspose(width, 2, 2)(x)])
        x = _block(layers, _block(layers, x, width, 3), width, 3)
    return layers.Conv2D(3, 1, activation="softmax")(x)


def vit(layers, x, width=192):
    x = layers.Reshape((-1, width))(layers.Conv2D(width, 8, 8)(x))
    for _ in range(4):
        y = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(3, width // 3)(y, y)])
        y = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(width)(y)])
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    return layers.Dense(CLASSES, "softmax")(x)


def keyword_spotter(layers, x):
    """A small DS-CNN on 10 cepstral coefficients per frame."""
    x = _block(layers, x, 64, (10, 4), 2)
    for _ in range(4):
        x = _block(layers, _block(layers, x, 64, 3, groups=64), 64)
    return layers.Dense(12, "softmax")(layers.GlobalAveragePooling2D()(x))


def ssdlite(keras, shape):
    """Its network, with boxes and scores for each anchor side by side."""
    layers, backbone = keras.layers, keras.applications.MobileNetV2(shape, 1.0, False, None)
    maps = [backbone.get_layer("block_13_expand_relu").output, backbone.output]

    def depthwise(x, stride=1):
        return _block(layers, x, x.shape[-1], 3, stride, x.shape[-1], "relu6")

    for width in (512, 256, 256, 128):
        x = depthwise(_block(layers, maps[-1], width // 2, activation="relu6"), 2)
        maps.append(_block(layers, x, width, activation="relu6"))
    heads = [
        [
            layers.Reshape((-1, size))(layers.Conv2D(size * (6 if i else 3), 1)(depthwise(x)))
            for i, x in enumerate(maps)
        ]
        for size in (4, 91)
    ]
    return keras.Model(
        backbone.input, layers.Concatenate()([layers.Concatenate(1)(h) for h in heads])
    )


_BODIES = {"ResNeXt": resnext, "UNet": unet, "ViT": vit, "KeywordSpotter": keyword_spotter}


def build(keras, name: str, size: int):
    shape = (size, 10, 1) if name == "KeywordSpotter" else (size, size, 3)
    if name == "SSDLite":
        return ssdlite(keras, shape)
    if name not in _BODIES:
        return getattr(keras.applications, name)(weights=None, input_shape=shape)
    images = keras.Input(shape)
    return keras.Model(images, _BODIES[name](keras.layers, images))
