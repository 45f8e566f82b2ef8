"""The chess inputs that a recipe can name. Submodules hold the position formats and the features."""

from ranvier.recipe import Chess768, HalfKAv2Hm, HalfKP, KingBuckets, MirroredHalfKP

__all__ = ["Chess768", "HalfKAv2Hm", "HalfKP", "KingBuckets", "MirroredHalfKP"]
