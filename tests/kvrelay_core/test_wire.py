import dataclasses

import pytest

from kvrelay_core import api, report, request
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import inference_pb2, pod_pb2
from kvtransfer import messages

PAIRS = [(api.Delta, inference_pb2.GenerateResponse)] + [
    (value, getattr(inference_pb2 if module is api else pod_pb2, name))
    for module in (api, report, request, messages)
    for name, value in vars(module).items()
    if dataclasses.is_dataclass(value) and value.__module__ == module.__name__ and value is not api.Delta
]


@pytest.mark.parametrize(("value_type", "message_type"), PAIRS)
def test_each_dataclass_has_the_fields_of_its_message(value_type, message_type):
    names = {field.name for field in dataclasses.fields(value_type)}
    names |= {"following"} if value_type is api.Delta else set()  # the client unpacks these into Deltas
    assert names == set(message_type.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    ("value", "message_type"),
    [
        (api.Sampling(), inference_pb2.Sampling),
        (api.Sampling(temperature=0, seed=0, ignore_eos=False, logit_bias={0: 0.0}), inference_pb2.Sampling),
        (request.Command("id", stop_choice=0), pod_pb2.Command),
        (request.Command("id", chunk_policy=request.ChunkPolicy(0, 0)), pod_pb2.Command),
        (request.Output("id", prompt=request.PromptReport(0, ())), pod_pb2.Output),
    ],
)
def test_zero_and_unset_stay_apart(value, message_type):
    sent = to_proto(message_type, value).SerializeToString()
    assert from_proto(type(value), message_type.FromString(sent)) == value
