"""Reads what an offline W&B run has written."""


def wandb_records(path):
    """An offline run's file is a LevelDB log of protobuf records, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, records, parts = path.read_bytes(), 7, [], b""
    while position + 7 <= len(content):
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        parts += content[position + 7 : position + 7 + length]
        position += 7 + length
        if (left := -position % 32768) < 7:
            position += left
        if kind in (1, 4):  # a whole record, or its last part
            records.append(Record.FromString(parts))
            parts = b""
    return records
