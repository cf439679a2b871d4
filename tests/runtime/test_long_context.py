import psutil

from kvchat import Engine, Progress, Request, Settings


def test_16000_tokens_run_in_chunks_with_progress_and_flat_memory(tiny):
    model = tiny(max_position_embeddings=16384, num_attention_heads=2, num_hidden_layers=1)
    request = Request(raw=tuple(range(100, 16100)), settings=Settings(max_tokens=2, min_tokens=2))
    events, resident = [], {}
    with Engine(model, precision="fp32", disk_cache=0) as engine:
        for event in engine.generate(request):
            events.append(event)
            if isinstance(event, Progress):
                resident[event.done] = psutil.Process().memory_info().rss
    reply = events[-1].reply
    assert (reply.prompt_tokens, reply.completion_tokens) == (16000, 2)
    assert len(resident) > 30
    # In one pass, the attention scores alone would take 2 GB, and the logits 3 GB.
    early = min(size for done, size in resident.items() if done >= 2048)
    assert max(resident.values()) - early < 128 * 2**20
