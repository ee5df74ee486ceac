import numpy as np
import pytest

from ckpt_run.format.packing import pack, unpack


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("width", [0, 1, 7, 24, 37])
def test_a_row_is_one_little_endian_number(bits, width):
    signed = np.random.default_rng(0).integers(-128, 128, (3, width), np.int8)
    low = signed.astype(int) % 2**bits
    packed = pack(signed, bits)
    for row, stored in zip(low.tolist(), packed, strict=True):
        number = sum(value << place * bits for place, value in enumerate(row))
        assert stored.tobytes() == number.to_bytes(-(-width * bits // 8), "little")
    assert np.array_equal(pack(signed[0], bits), packed[0])
    assert np.array_equal(unpack(packed, bits, width), low)
