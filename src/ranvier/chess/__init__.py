"""Chess: the inputs that a recipe can name. Within are the formats of positions, and their features."""

from ranvier.recipe import Chess768, HalfKAv2Hm, HalfKP, KingBuckets, MirroredHalfKP

__all__ = ["Chess768", "HalfKAv2Hm", "HalfKP", "KingBuckets", "MirroredHalfKP"]
