"""Residual networks."""

from collections.abc import Iterator, Sequence

from memviz.frameworks.mxnet.library import import_mxnet
from memviz.zoo import parts
from memviz.zoo.parts import Model, Symbol, activation, batch_norm, conv_bn, conv_bn_relu, images

Image = int | tuple[int, int]


def _blocks(depths: Sequence[int], width: int) -> Iterator[tuple[str, int, int, bool]]:
    """Each block's name, width and stride, and whether it opens its stage."""
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if block == 0 and stage > 0 else 1
            yield f"stage{stage + 1}_block{block + 1}", width << stage, stride, block == 0


def resnet(
    depths: Sequence[int] = (3, 4, 6, 3),
    *,
    width: int = 64,
    batch: int = 32,
    image: Image = 224,
    classes: int = 1000,
) -> Model:
    """The example network of mxnet-memonger."""
    sym = import_mxnet().sym

    def unit(x: Symbol, name: str, filters: int, kernel: int, stride: int = 1) -> Symbol:
        x = parts.convolution(x, f"{name}_conv", filters, kernel, stride, no_bias=False)
        x = batch_norm(x, f"{name}_bn", fix_gamma=True)
        return sym.LeakyReLU(x, act_type="leaky", name=f"{name}_relu")  # fusion needs it said

    x = parts.max_pool(unit(sym.var("data"), "stem", width, 7, 2), "stem_pool", pad=0)
    for name, inner, stride, opens_stage in _blocks(depths, width):
        branch = unit(x, f"{name}_reduce", inner, 1)
        branch = unit(branch, f"{name}_spatial", inner, 3, stride)
        branch = unit(branch, f"{name}_expand", 4 * inner, 1)
        shortcut = unit(x, f"{name}_shortcut", 4 * inner, 1, stride) if opens_stage else x
        x = sym.elemwise_add(parts.marked(shortcut), branch, name=f"{name}_add")
    return parts.classifier(parts.global_mean(x, "head"), classes), images(batch, image)


def tensorpack_resnet(
    depths: Sequence[int] = (3, 4, 6, 3),
    *,
    width: int = 64,
    batch: int = 64,
    image: Image = 224,
    classes: int = 1000,
) -> Model:
    """The standard ResNet of tensorpack's large-batch benchmark: one tower of eight."""
    sym = import_mxnet().sym
    x = parts.max_pool(conv_bn_relu(sym.var("data"), "stem", width, 7, 2), "stem_pool")
    for name, inner, stride, opens_stage in _blocks(depths, width):
        branch = conv_bn_relu(x, f"{name}_reduce", inner, 1)
        branch = conv_bn_relu(branch, f"{name}_spatial", inner, 3, stride)
        branch = conv_bn(branch, f"{name}_expand", 4 * inner, 1)
        shortcut = conv_bn(x, f"{name}_shortcut", 4 * inner, 1, stride) if opens_stage else x
        x = activation(sym.elemwise_add(branch, shortcut, name=f"{name}_add"), f"{name}_relu")
    return parts.classifier(parts.global_mean(x, "head"), classes), images(batch, image)


def se_resnext(
    depths: Sequence[int] = (3, 4, 6, 3),
    *,
    width: int = 128,
    groups: int = 32,
    bare: bool = False,
    dropout: float = 0.0,
    batch: int = 4,
    image: Image = 224,
    classes: int = 1000,
) -> Model:
    """The SE-ResNeXt of PaddlePaddle's executor tests. A `bare` layer is its convolution alone."""
    sym = import_mxnet().sym

    def layer(x: Symbol, name: str, *shape: int, relu: bool, groups: int = 1) -> Symbol:
        x = parts.convolution(x, f"{name}_conv", *shape, num_group=groups)
        if bare:
            return x
        x = batch_norm(x, f"{name}_bn")
        return activation(x, f"{name}_relu") if relu else x

    def excited(x: Symbol, name: str, channels: int) -> Symbol:
        gate = sym.mean(x, axis=(2, 3), name=f"{name}_mean")
        gate = sym.FullyConnected(gate, num_hidden=max(channels // 16, 1), name=f"{name}_squeeze")
        gate = activation(gate, f"{name}_squeeze_relu")
        gate = sym.FullyConnected(gate, num_hidden=channels, name=f"{name}_excite")
        gate = activation(gate, f"{name}_excite_sigmoid", "sigmoid")
        gate = sym.Reshape(gate, shape=(0, 0, 1, 1), name=f"{name}_gate")
        return sym.broadcast_mul(x, gate, name=f"{name}_scale")

    x = sym.var("data")
    for index, stride in enumerate((2, 1, 1), 1):
        x = layer(x, f"stem_layer{index}", 16, 3, stride, relu=True)
    x = parts.max_pool(x, "stem_pool")
    for name, inner, stride, opens_stage in _blocks(depths, width):
        branch = layer(x, f"{name}_reduce", inner, 1, relu=True)
        branch = layer(branch, f"{name}_spatial", 2 * inner, 3, stride, relu=True, groups=groups)
        branch = excited(layer(branch, f"{name}_expand", 2 * inner, 1, relu=False), name, 2 * inner)
        if opens_stage:
            x = layer(x, f"{name}_shortcut", 2 * inner, 2 * stride - 1, stride, relu=False)
        x = activation(sym.elemwise_add(x, branch, name=f"{name}_add"), f"{name}_relu")
    x = sym.mean(x, axis=(2, 3), name="head_mean")
    if dropout:
        x = sym.Dropout(x, p=dropout, name="head_dropout")
    return parts.classifier(x, classes), images(batch, image)
