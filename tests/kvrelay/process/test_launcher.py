"""The pods of `kvrelay serve` share one machine."""

import shutil
from pathlib import Path

from kvrelay import Client, Sampling
from kvrelay_core import machine
from support.checkpoints import make_tiny, random_prompt
from support.processes import has_ended, wait_until

SAMPLING = Sampling(max_tokens=20, seed=1, logprobs=1, ignore_eos=True)


def mapped(process, label):
    """The permissions and the inode of each mapping of a file in memory."""
    lines = map(str.split, Path(f"/proc/{process.pid}/maps").read_text().splitlines())
    return {(words[1], words[4]) for words in lines if f"/memfd:kvrelay-{label}" in " ".join(words[5:])}


def uses_dev_shm(process):
    return any(each.path.startswith("/dev/shm") for each in [*process.memory_maps(), *process.open_files()])


async def test_pods_share_weights_cores_and_pages_and_kill_9_leaves_nothing(cluster, processes, tiny):
    server, prompt = processes.start("serve", tiny, "--local-prefill-tokens=0"), random_prompt(300)
    with Client(server.address()) as client:
        answer = client.generate(prompt, SAMPLING)
    assert answer.trace.transferred_tokens == 299
    await cluster.assert_undisturbed(answer, prompt, SAMPLING)
    server.logged("come through shared memory")
    assert server.log().count(f"{machine.num_usable_cores()} thread") == 2
    assert server.log().count("weights and cores in shared memory (memfd, not /dev/shm)") == 2

    first, second = server.children()
    ((permissions, inode),) = mapped(first, "weights")
    assert mapped(second, "weights") == {("r--s", inode)} == {(permissions, inode)}
    assert len(mapped(first, "cores") | mapped(second, "cores")) == 1
    assert [bool(mapped(pod, "pages")) for pod in (first, second)] == [True, False]  # decode only reads them
    family = [server, *server.children(recursive=True)]
    assert not any(map(uses_dev_shm, family))  # so its size does not matter, and nothing can stay in it
    server.kill()
    wait_until(lambda: all(map(has_ended, family)))


def test_a_restarted_pod_does_not_mix_new_weights_with_the_shared_ones(processes, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    server = processes.start("serve", folder)
    server.address()
    other = make_tiny(tmp_path / "other", dtype="bfloat16", seed=1)
    (other / "model.safetensors").replace(folder / "model.safetensors")
    server.children()[0].kill()
    server.logged("have changed since the other pods read them")
