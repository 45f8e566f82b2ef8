"""Ways to damage a file: its bytes, its words, or the values of its recipe or header."""

import copy
import json
import math
import random
import re

_ODD_NUMBERS = [0, 1, 2, 3, -1, 7, 65, 1000, *(2**power for power in (16, 20, 24, 30, 31, 32, 62, 63, 100))]
_ODD_NUMBERS += [0.0, 0.5, -0.5, 0.999999, 1e-30, 1e-46, 1e30, 1e39, 1e308, math.inf, math.nan]
_ODD_VALUES = ["", "input", "a.b", "猫\0", True, False, [], {}, [[]], [0, 0], [[1, 1]], {"type": "linear"}]
_ODD_WORDS = [str(each).encode() for each in _ODD_NUMBERS] + [b"9" * 5000, b"9999-99-99", b"0001-01-01"]
_ODD_WORDS += [b"", b'"', b"'", b"\n", b"\r", b",", b";", b"\t", b":", b"|", b"\0", b"\xff", "٣".encode()]
_ODD_WORDS += [b"[" * 2000, b"{a=" * 200 + b"1" + b"}" * 200, b"a." * 2000 + b"a", b"x" * 70_000]


def in_bytes(content: bytes, chance: random.Random, head: int | None = None) -> bytes:
    """Half of the changes fall within the `head`, where a large file has its structure."""
    damaged = bytearray(content)
    for _ in range(chance.choice([1, 1, 1, 2, 8])):
        at = chance.randrange(min(len(damaged), chance.choice([head or math.inf, math.inf])))
        length, other = chance.choice([1, 1, 2, 4, 32, 300]), chance.randrange(len(damaged))
        match chance.randrange(8):
            case 0 | 1:
                damaged[at] ^= 1 << chance.randrange(8)
            case 2:
                damaged[at : at + length] = chance.randbytes(length)
            case 3:
                damaged[at : at + length] = chance.choice([b"\0", b"\xff"]) * length
            case 4:
                damaged[at : at + length] = damaged[other : other + length]
            case 5:
                damaged[at:at] = damaged[other : other + length]
            case 6:
                del damaged[at + 1 : at + 1 + length]
            case 7:
                del damaged[at + 1 :]
    return bytes(damaged)


def in_text(content: bytes, chance: random.Random) -> bytes:
    if chance.random() < 0.4:
        return in_bytes(content, chance)
    words = re.findall(rb"[\w.+-]+|.", content, re.DOTALL)
    for _ in range(chance.choice([1, 1, 2, 4])):
        words[chance.randrange(len(words))] = chance.choice(chance.choice([_ODD_WORDS, words]))
    return b"".join(words)


def in_values(tree, chance: random.Random, donors=()):
    """It stays well formed, and so gets past the parser. Keys and values may come from the `donors`."""
    tree = copy.deepcopy(tree)
    for _ in range(chance.choice([1, 1, 2, 3])):
        if not (places := list(_places(tree))):
            break
        table, key = chance.choice(places)
        other, others_key = chance.choice(list(_places(chance.choice([tree, *donors]))))
        match chance.randrange(8):
            case 0:
                del table[key]
            case 1:
                table[key] = copy.deepcopy(chance.choice(_ODD_VALUES))
            case 2 if isinstance(table, list):
                table.insert(key, copy.deepcopy(chance.choice(table)))
            case 2 | 3 if isinstance(table, dict) and isinstance(others_key, str):
                table[others_key] = copy.deepcopy(other[others_key])
            case 3 | 4:
                like = [each[at] for donor in (tree, *donors) for each, at in _places(donor) if at == key]
                table[key] = copy.deepcopy(chance.choice(like))
            case _:
                is_flag = isinstance(table[key], bool)
                table[key] = not table[key] if is_flag else chance.choice(_ODD_NUMBERS)
    return tree


def _places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _places(value)


def in_safetensors(content: bytes, chance: random.Random) -> bytes:
    start = 8 + int.from_bytes(content[:8], "little")
    if chance.random() < 0.25:
        return in_bytes(content, chance, head=start)
    index = json.loads(content[8:start])
    if chance.random() < 0.2:
        entry = index[name := chance.choice(sorted(index.keys() - {"__metadata__"}))]
        match chance.randrange(4):
            case 0:
                entry["shape"] = chance.choice([entry["shape"][::-1], [math.prod(entry["shape"])], []])
            case 1:
                entry["dtype"] = chance.choice(["I32", "U32", "I64", "F64", "F32", "BF16", "BOOL", "C64"])
            case 2:
                index[f"{name}x"] = index.pop(name)
            case 3:
                index = in_values(index, chance)
    else:
        header = in_values(json.loads(index["__metadata__"]["ranvier"]), chance)
        index["__metadata__"]["ranvier"] = json.dumps(header)
    encoded = json.dumps(index).encode()
    return len(encoded).to_bytes(8, "little") + encoded + content[start:]
