"""Networks that reach the CPU backend's special paths: skipped zeros, half tiles and tensors beyond L2."""

from ranvier.recipe import Chess768, MirroredHalfKP, SoftmaxCrossEntropy, SparseInput
from tests.backends.cases import CASES, OPTIMIZERS, dense_network, sparse_network

CPU_CASES = {
    **CASES,
    # A third to a half of the activations are not zero, so some rows skip and their neighbours do not.
    "zeros": dense_network(70, 197, 163, 131, 3, activation="crelu", batch_size=71),
    "zeros-summed": dense_network(9, 131, 99, 2, activation="relu", batch_size=403),
    "zeros-uncached": dense_network(30, 523, 517, 67, activation="relu", batch_size=139),
    **{
        f"tile-edge-{width}": dense_network(width, width + 64, width, 2) for width in (16, 17, 32, 33, 63, 65)
    },
    **{f"table-edge-{width}": sparse_network(Chess768(), width) for width in (15, 17, 33, 81, 97)},
    "narrow-units": dense_network(270, 32, 261, 31, 70, 4, 50, 5, batch_size=75),
    "softmax-whole-tiles": dense_network(5, 9, 128, loss=SoftmaxCrossEntropy()),
    "uncached-rows": sparse_network(SparseInput(features=9001), 67, optimizer=OPTIMIZERS["adamw-dense"]),
    "uncached-pairs": sparse_network(MirroredHalfKP(), 128, batch_size=1100),
}
