"""The server in front of a remote model."""

import httpx
from mock_llm import Reply


def test_a_remote_model_is_served_and_its_failure_is_a_bad_gateway(serving, llm):
    fields = {"q": "Click <b>Save</b> now.", "source": "en", "target": "tlh"}
    with (
        serving(f"en:tlh={llm.url}", remote_retries=0) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        assert client.get("/status").json()["models"] == ["mock"]
        # The web page always asks for alternatives and links.
        response = client.post("/translate", json=fields | {"alternatives": 3, "alignment": True})
        expected = {"translatedText": "Pyvpx <b>Fnir</b> abj.", "alternatives": [], "links": []}
        assert response.json().items() >= expected.items()
        llm.queue_replies(Reply("internal detail", 503))
        response = client.post("/translate", json=fields)
        assert response.status_code == 502
        assert "internal detail" not in response.text and llm.url not in response.text
