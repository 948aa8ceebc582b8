"""What the pages need that do not yet carry their own marks and define their own names."""

NOT_RUN = {
    ("development.md", "make test"),
    ("performance.md", "make bench"),
    ("compatibility.md", "pytest"),
    ("choices.md", "examples/chooser.py"),
    ("cluster.md", "sbatch"),
    ("order.md", "divmod(i, W)"),
    ("remote.md", "--out s3://"),
}


def is_listed(block):
    return any(block.page == page and text in block.text for page, text in NOT_RUN)


def names(page):
    import numpy as np

    import tokenloom as tl

    if page.name == "decontamination.md":
        return {"tl": tl}
    if page.name not in ("api.md", "weights.md", "choices.md"):
        return {}
    import torch
    import transformers

    if page.name == "choices.md":
        scale = torch.ones(1, requires_grad=True)

        def model(question_pooled, choice_pooled, **_):
            return scale * (choice_pooled * question_pooled[:, None]).sum(2)

        return {"np": np, "games": [], "model": model, "cross_entropy": torch.nn.functional.cross_entropy}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    return {"tl": tl, "model": model, "checkpoint": {}}
