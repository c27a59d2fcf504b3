"""A name selects its model, over gRPC and HTTP, and the reply names the model that answered."""

import httpx2 as httpx

from draftwire_draft.generation.context import Limits
from tests.support.cluster import failure_of
from tests.support.oracle import Oracle
from tests.support.services import eventually
from tests.support.tiny import PROMPT, text_of

GREEDY = {"temperature": 0, "ignore_eos": True}


async def test_a_name_gets_its_model_or_an_error_and_never_another_model(cluster, zoo, target):
    alpha = target
    beta = zoo.model(seed=9)
    truths = {
        model: text_of(Oracle(model).generate(PROMPT, 8, **GREEDY)) for model in (alpha, beta)
    }
    assert truths[alpha] != truths[beta]
    verifiers = [await cluster.verifier(model, pass_seconds=0) for model in (alpha, beta)]
    limits = Limits(remembered_seconds=2, new_request_patience=0.2)
    draft = await cluster.draft(*verifiers, http="127.0.0.1:0", limits=limits)
    client = await cluster.client(draft, resume_timeout=0)
    http = await cluster.enter_async_context(
        httpx.AsyncClient(base_url=f"http://{draft.http_address}/v1", timeout=60, trust_env=False)
    )

    def over_grpc(name):
        return client.generate(PROMPT, model=name, max_tokens=8, **GREEDY)

    def over_http(name):
        return http.post(
            "/completions", json={"model": name, "prompt": PROMPT, "max_tokens": 8, **GREEDY}
        )

    async def check_answer(name, model):
        reply = await over_grpc(name)
        assert (reply.start.model, reply.text) == (model, truths[model])
        body = (await over_http(name)).json()
        assert (body["model"], body["choices"][0]["text"]) == (model, truths[model])

    async def check_error(name, code, status):
        assert (await failure_of(over_grpc(name))).code().name == code
        assert (await over_http(name)).status_code == status

    async def listed():
        return [card["id"] for card in (await http.get("/models")).json()["data"]]

    assert await listed() == [beta, alpha]
    for name, model in ((alpha, alpha), (beta, beta), ("", beta)):
        await check_answer(name, model)
    await check_error("gamma", "NOT_FOUND", 404)

    await verifiers[1].stop()
    await check_error(beta, "UNAVAILABLE", 503)
    await eventually(lambda: beta not in draft.fleet.available_models())
    assert await listed() == [alpha]
    await check_error(beta, "UNAVAILABLE", 503)
    await check_answer("", alpha)
