"""A model's config as clients and models read it."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from tritonclient.grpc import model_config_pb2

from despina.protocol.tensors import DTYPES

# A config spells KServe's INT32 as TYPE_INT32, and its BYTES as TYPE_STRING.
CONFIG_TYPES: dict[str, int] = {
    datatype: model_config_pb2.DataType.Value(f"TYPE_{datatype.replace('BYTES', 'STRING')}")
    for datatype in DTYPES
}
WIRE_TYPES = {number: datatype for datatype, number in CONFIG_TYPES.items()}


def plain(message: Message) -> dict[str, Any]:
    """A message as Triton writes it in JSON.

    Protobuf's own mapping differs: it quotes 64-bit integers and leaves out defaults.
    """
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            item_field = field.message_type.fields_by_name["value"]
            fields[field.name] = {str(key): _plain(item_field, value[key]) for key in sorted(value)}
        elif isinstance(value, Message | str | int | float):
            fields[field.name] = _plain(field, value)
        else:
            fields[field.name] = [_plain(field, item) for item in value]
    return fields


def _plain(field: FieldDescriptor, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return plain(value) if field.message_type else value


def parameters_of(config: model_config_pb2.ModelConfig) -> dict[str, str]:
    """Those that are set: neither empty, nor still a template's placeholder."""
    values = {name: each.string_value.strip() for name, each in sorted(config.parameters.items())}
    return {name: value for name, value in values.items() if value and not value.startswith("${")}
