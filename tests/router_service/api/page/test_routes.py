async def test_a_pod_that_is_set_up_wrongly_has_its_cause_in_plain_words(cluster):
    locked, other = await cluster.pod("decode", secret="its own"), await cluster.pod("prefill", page_size=8)
    router = await cluster.router(locked, await cluster.pod("decode"), other)
    _, state = await router.get("/page/state")
    assert [pod["state"] for pod in state["pods"]] == ["not used", "ready", "not used"]
    assert state["pods"][0]["cause"] == "is not used: this pod has another --pod-secret"
    assert state["pods"][2]["cause"].endswith("page size 8 against 16")


async def test_the_page_runs_one_choice_of_one_prompt(cluster):
    router = await cluster.router()
    for body in ({"prompt": ["A", "B"]}, {"prompt": "A", "n": 2}):
        status, reply = await router.post("/page/completions", **body)
        assert (status, reply["error"]["param"]) == (400, "prompt")
