"""The protobuf messages that we read, declared here so as to need neither TensorFlow nor Caffe."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

_SCHEMA = """
name: "towerfeed.proto"
message_type {
  name: "Datum"
  field { number: 1 name: "channels" type: TYPE_INT32 }
  field { number: 2 name: "height" type: TYPE_INT32 }
  field { number: 3 name: "width" type: TYPE_INT32 }
  field { number: 4 name: "data" type: TYPE_BYTES }
  field { number: 5 name: "label" type: TYPE_INT32 }
  field { number: 6 name: "float_data" type: TYPE_FLOAT label: LABEL_REPEATED }
  field { number: 7 name: "encoded" type: TYPE_BOOL }
}
message_type { name: "Example" field { number: 1 name: "features" type_name: ".Features" } }
message_type {
  name: "Features"
  field { number: 1 name: "entries" type_name: ".Entry" label: LABEL_REPEATED }
}
message_type {
  name: "Entry"
  field { number: 1 name: "key" type: TYPE_BYTES }
  field { number: 2 name: "value" type_name: ".Feature" }
}
message_type {
  name: "Feature"
  field { number: 1 name: "bytes" type_name: ".Bytes" }
  field { number: 3 name: "integers" type_name: ".Integers" }
}
message_type {
  name: "Bytes"
  field { number: 1 name: "value" type: TYPE_BYTES label: LABEL_REPEATED }
}
message_type {
  name: "Integers"
  field { number: 1 name: "value" type: TYPE_INT64 label: LABEL_REPEATED }
}
"""

_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
Datum: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Datum"))
_Example: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


def example_features(payload: bytes) -> dict[bytes, Any]:
    """A tf.train.Example's features; each has `.bytes.value` and `.integers.value`."""
    return {entry.key: entry.value for entry in _Example.FromString(payload).features.entries}
