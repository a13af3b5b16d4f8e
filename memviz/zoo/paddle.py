"""Networks built as Paddle static programs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from memviz.core.workload import Workload
from memviz.frameworks.paddle.library import import_paddle


def se_resnext(
    depths: Sequence[int] = (3, 4, 6, 3),
    *,
    width: int = 128,
    groups: int = 32,
    bare: bool = False,
    dropout: float = 0.0,
    batch: int = 4,
    image: int = 224,
    classes: int = 1000,
    pir: bool = False,
) -> Workload:
    """The SE-ResNeXt of Paddle's executor tests. A `bare` layer is its convolution alone."""
    paddle = import_paddle()
    nn, functional, dense = paddle.nn, paddle.nn.functional, paddle.static.nn.fc

    def layer(
        x: Any, filters: int, kernel: int, stride: int = 1, *, relu: bool, groups: int = 1
    ) -> Any:
        convolution = nn.Conv2D(
            x.shape[1], filters, kernel, stride, padding=kernel // 2, groups=groups, bias_attr=False
        )
        x = convolution(x)
        return x if bare else nn.BatchNorm(filters, act="relu" if relu else None)(x)

    def excited(x: Any, channels: int) -> Any:
        gate = dense(x.mean(axis=[2, 3]), max(channels // 16, 1), activation="relu")
        gate = dense(gate, channels, activation="sigmoid")
        return x * gate.reshape([0, 0, 1, 1])

    def block(x: Any, inner: int, stride: int) -> Any:
        branch = layer(x, inner, 1, relu=True)
        branch = layer(branch, 2 * inner, 3, stride, relu=True, groups=groups)
        branch = excited(layer(branch, 2 * inner, 1, relu=False), 2 * inner)
        if x.shape[1] != 2 * inner:
            x = layer(x, 2 * inner, 2 * stride - 1, stride, relu=False)
        return functional.relu(x + branch)

    with new_program(pir=pir) as program:
        side = image if pir else -1  # under PIR, open sides would take a run to trace
        x = paddle.static.data("data", [-1, 3, side, side])
        label = paddle.static.data("label", [-1, 1], "int64")
        for stride in (2, 1, 1):
            x = layer(x, 16, 3, stride, relu=True)
        x = functional.max_pool2d(x, 3, stride=2, padding=1)
        for stage, depth in enumerate(depths):
            for index in range(depth):
                x = block(x, width << stage, 2 if index == 0 and stage > 0 else 1)
        x = x.mean(axis=[2, 3])
        if dropout:
            x = functional.dropout(x, dropout)
        loss = functional.cross_entropy(dense(x, classes), label)
        paddle.optimizer.Momentum(0.01, 0.9).minimize(loss)
    return Workload(program, {"data": (batch, 3, image, image)}, optimizer="momentum")


@contextmanager
def new_program(*, pir: bool) -> Iterator[Any]:
    """A program to build in, numbered from zero. Paddle's mode is put back afterwards."""
    paddle = import_paddle()
    guard = paddle.pir_utils.IrGuard if pir else paddle.pir_utils.OldIrGuard
    with guard(), paddle.utils.unique_name.guard():
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            yield program
