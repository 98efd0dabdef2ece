"""Writes TFRecord files and tar shards with protobuf and tarfile, and no TensorFlow."""

import io
import pickle
import struct
import tarfile

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format


def _map(owner, field, value):
    entry = field.title().replace("_", "") + "Entry"
    return f"""message_type {{ name: "{owner}"
      field {{ number: 1 name: "{field}" type_name: "{entry}" label: LABEL_REPEATED }}
      nested_type {{ name: "{entry}" options {{ map_entry: true }}
        field {{ number: 1 name: "key" type: TYPE_STRING }}
        field {{ number: 2 name: "value" type_name: "{value}" }} }} }}"""


def _list(name, kind):
    field = f'number: 1 name: "value" type: TYPE_{kind} label: LABEL_REPEATED'
    return f'message_type {{ name: "{name}" field {{ {field} }} }}'


_SCHEMA = f"""name: "example.proto" syntax: "proto3"
{_list("Bytes", "BYTES")} {_list("Floats", "FLOAT")} {_list("Integers", "INT64")}
message_type {{ name: "Feature" oneof_decl {{ name: "kind" }}
  field {{ number: 1 name: "bytes_list" type_name: "Bytes" oneof_index: 0 }}
  field {{ number: 2 name: "float_list" type_name: "Floats" oneof_index: 0 }}
  field {{ number: 3 name: "int64_list" type_name: "Integers" oneof_index: 0 }} }}
message_type {{ name: "FeatureList"
  field {{ number: 1 name: "feature" type_name: "Feature" label: LABEL_REPEATED }} }}
{_map("Features", "feature", "Feature")} {_map("FeatureLists", "feature_list", "FeatureList")}
message_type {{ name: "SequenceExample"
  field {{ number: 1 name: "context" type_name: "Features" }}
  field {{ number: 2 name: "feature_lists" type_name: "FeatureLists" }} }}"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
SequenceExample = message_factory.GetMessageClass(_pool.FindMessageTypeByName("SequenceExample"))


def _fill(feature, values):
    values = values if isinstance(values, list) else [values]
    if values:
        kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])]
        getattr(feature, kind).value.extend(values)


def example(features, lists=None):
    """An Example, or with `lists` a SequenceExample, from Python values or lists of them."""
    message = SequenceExample()
    for name, values in features.items():
        _fill(message.context.feature[name], values)
    for name, steps in (lists or {}).items():
        stored = message.feature_lists.feature_list[name]
        for values in steps:
            _fill(stored.feature.add(), values)
    return message.SerializeToString(deterministic=True)


def framed(records):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def tar(members, **options):
    """An archive of (name, bytes) pairs."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", **options) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5  # PAX gives a fraction a header of its own.
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def as_lists(batch):
    """Each column as plain Python values."""
    return {
        name: values.tolist() if hasattr(values, "tolist") else [row.tolist() for row in values]
        for name, values in batch.items()
    }


def all_rows(source):
    return as_lists(source.read(range(len(source))))


def assert_a_copy_reads(source, runs, expected):
    """One reader of an unpickled `source` gives each run of rows, in turn."""
    with pickle.loads(pickle.dumps(source)).open() as read:
        for rows in runs:
            wanted = {name: [column[r] for r in rows] for name, column in expected.items()}
            assert as_lists(read(np.array(rows))) == wanted
