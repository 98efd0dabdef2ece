"""The protobuf bytes that surround the values of a tf.train.Example."""

BYTES, FLOATS, INTEGERS = 1, 2, 3  # tf.train.Feature's fields
PADDED = 5  # bytes in the varint of a length that differs between records


def varint(number: int, width: int = 0) -> bytes:
    width = width or max(1, -(-number.bit_length() // 7))
    return bytes((number >> 7 * i) & 127 | 128 * (i < width - 1) for i in range(width))


def field(number: int, size: int, width: int = 0) -> bytes:
    """What comes before a field of `size` bytes."""
    return bytes([number << 3 | 2]) + varint(size, width)


def list_head(key: str, kind: int, size: int, width: int = 0) -> bytes:
    """What comes before a feature's list, whose fields take `size` bytes."""
    head = field(kind, size, width)
    head = field(1, len(key.encode())) + key.encode() + field(2, len(head) + size, width) + head
    return field(1, len(head) + size, width) + head


def entry_head(key: str, kind: int, size: int, width: int = 0) -> bytes:
    """What comes before the `size` bytes of a feature's one value, or of its packed numbers."""
    head = field(1, size, width)
    return list_head(key, kind, len(head) + size, width) + head
