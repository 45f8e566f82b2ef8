"""Training across machines with MPI, and the pieces of it that are useful on their own."""

from ranvier.cluster.compressed import Compressed, compress, decompress, matmul
from ranvier.cluster.ranks import rank, size
from ranvier.cluster.split_matrix import SplitMatrix

__all__ = ["Compressed", "SplitMatrix", "compress", "decompress", "matmul", "rank", "size"]
