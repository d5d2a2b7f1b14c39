"""Ways to spoil a frame of either transport."""

import torch

PAGE = 16


def resize(frame, num_tokens, slot_bytes):
    """By so many tokens."""
    if frame.HasField("offer"):
        frame.offer.num_places += num_tokens
        frame.offer.blocks[:] = (list(frame.offer.blocks) * 2)[: -(-frame.offer.num_places // PAGE)]
    else:
        frame.data = (frame.data * 2)[: len(frame.data) + num_tokens * slot_bytes]


def is_state(frame, pod):
    return frame.group == len(pod.context.pools)


def flip_a_bit(frame, pod):
    """In what it carries, or else in the memory that it offers."""
    if not frame.HasField("offer"):
        frame.data = bytes([frame.data[0] ^ 1]) + frame.data[1:]
    elif is_state(frame, pod):
        pod.context.states[frame.offer.blocks[0]].view(torch.uint8)[0] ^= 1
    else:
        pod.context.pools[frame.group].pages(PAGE)[0][-1, -1, frame.offer.blocks[0], :1].view(torch.uint8)[
            0
        ] ^= 1
