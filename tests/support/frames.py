"""Ways to spoil a frame of either transport."""

import torch

PAGE = 16


def resize(frame, num_tokens, slot_bytes):
    """By so many tokens."""
    if frame.HasField("offer"):
        frame.offer.num_tokens += num_tokens
        frame.offer.places[:] = (list(frame.offer.places) * 2)[: -(-frame.offer.num_tokens // PAGE)]
    else:
        frame.kv = (frame.kv * 2)[: len(frame.kv) + num_tokens * slot_bytes]


def is_state(frame):
    return bool(frame.state) or (frame.HasField("offer") and not frame.offer.num_tokens)


def flip_a_bit(frame, pod):
    """In what it carries, or else in the memory that it offers."""
    if not frame.HasField("offer"):
        frame.kv = bytes([frame.kv[0] ^ 1]) + frame.kv[1:]
    elif is_state(frame):
        pod.memory.states[frame.offer.places[0]].view(torch.uint8)[0] ^= 1
    else:
        pod.memory.pool.pages(PAGE)[-1, -1, frame.offer.places[0], :1].view(torch.uint8)[0] ^= 1
