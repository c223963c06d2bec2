"""The 64-bit HighwayHash, with the key that Riegeli uses. It is slow, and meant for headers."""

import struct

_M32, _M64 = 2**32 - 1, 2**64 - 1
_KEY = struct.unpack("<4Q", b"Riegeli/records\n" * 2)
_MUL0 = (0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3)
_MUL1 = (0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377)
_LANES = struct.Struct("<4Q")
_ZIPPER = (3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7)
_ZIPPED = bytes(half + at for half in (0, 16) for at in _ZIPPER).translate


def _swapped(lane: int) -> int:
    return (lane >> 32 | lane << 32) & _M64


def digest(data: bytes) -> bytes:
    mul0, mul1 = list(_MUL0), list(_MUL1)
    v0 = [mul ^ key for mul, key in zip(mul0, _KEY, strict=True)]
    v1 = [mul ^ _swapped(key) for mul, key in zip(mul1, _KEY, strict=True)]

    def update(*lanes: int) -> None:
        for i, lane in enumerate(lanes):
            v1[i] = high = (v1[i] + mul0[i] + lane) & _M64
            mul0[i] ^= (high & _M32) * (v0[i] >> 32)
            v0[i] = low = (v0[i] + mul1[i]) & _M64
            mul1[i] ^= (low & _M32) * (high >> 32)
        for to, other in ((v0, v1), (v1, v0)):
            a, b, c, d = _LANES.unpack(_ZIPPED(_LANES.pack(*other) * 8))
            to[:] = (to[0] + a) & _M64, (to[1] + b) & _M64, (to[2] + c) & _M64, (to[3] + d) & _M64

    left = len(data) % 32
    for lanes in _LANES.iter_unpack(data[: len(data) - left]):
        update(*lanes)
    if left:
        v0[:] = ((lane + (left << 32) + left) & _M64 for lane in v0)
        halves = struct.unpack("<8I", _LANES.pack(*v1))
        turned = ((half << left | half >> 32 - left) & _M32 for half in halves)
        v1[:] = _LANES.unpack(struct.pack("<8I", *turned))
        words, odd = data[-left:][: left & ~3], data[-left:][left & ~3 :]
        three = odd and bytes([odd[0], odd[len(odd) >> 1], odd[-1]])
        packet = words.ljust(28, b"\0") + data[-4:] if left & 16 else words.ljust(16, b"\0") + three
        update(*_LANES.unpack(packet.ljust(32, b"\0")))
    for _ in range(4):
        update(*map(_swapped, v0[2:] + v0[:2]))
    return ((v0[0] + v1[0] + mul0[0] + mul1[0]) & _M64).to_bytes(8, "little")
