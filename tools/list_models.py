"""Prints docs/models.md from the data of the families."""

from latenta.models.families import ALIASES, FAMILIES, Family
from latenta.models.mrope_families import MROPE_FAMILIES, REFUSED, Attention
from latenta.models.plain_families import PLAIN_FAMILIES
from latenta.models.releases import OLDEST

PAGE = """\
# Models

[`latenta.enable`](transformers.md) takes these model types of transformers 5.27, and any model
that contains one of them. Each type is tested against its own code in transformers, on a small
model with seeded weights. SmolLM2, which is a llama, is also tested as it is, and
[converted](conversion.md) to deepseek_v3. No other published checkpoint has been run.

<!-- `python tools/list_models.py > docs/models.md` writes this page. -->

## MLA

[deepseek_v4](deepseek-v4.md) has its own layer. All other types run on one layer, with the
[variations](layer.md#variations) in the second column.

| Model type | Beyond DeepSeek-V3's layer | `generate_batch` | Vision tower |
|---|---|---|---|
{mla}

transformers has no kimi_k2 type. After `import latenta`, its `from_pretrained` loads such a
checkpoint as deepseek_v3, without `trust_remote_code`. latenta's commands never run a checkpoint's
own code, so they need a tokenizer that transformers can read, such as a `tokenizer.json`.

## M-RoPE

All of these types also run their vision towers on latenta. So do
{towers}.

| Model type | Beyond Qwen2-VL's text attention |
|---|---|
{mrope}

## Llama-style

All of these types work with `generate_batch` and `latenta serve`.

| Model type | A whole decoder layer is one call |
|---|---|
{plain}

## Refused

| Model type | Because |
|---|---|
{refused}"""


def listed(marks: dict[str, object]) -> str:
    return "; ".join(text for text, is_on in marks.items() if is_on)


def of_mla(family: Family) -> str:
    features = family.features
    return listed(
        {
            "sparse": family.indexer_pairing,
            "shared indices": family.shares_indices,
            "shared latents": family.shares_latents,
            "pooled index keys": features.index_pooling,
            "sliding layers": family.slides,
            "linear layers": family.is_hybrid,
            "no rotation": family.pairing == "none",
            "M-RoPE": family.has_axes,
            "gates": features.gate or features.gated_queries,
            "sinks": features.sink,
            "a norm of the rope key": features.rope_norm,
            "scales by rank": family.rank_scales,
            "scales by position": family.scales_by_position or features.head_scaling,
            "needs transformers {}.{}".format(*family.oldest): family.oldest > OLDEST,
        }
    )


def of_mrope(text: Attention) -> str:
    norms = f"head norms {'after' if text.norm_after else 'before'} the rotation"
    return listed(
        {
            norms + ", by 1 + weight" * bool(text.norm_offset): text.norms,
            "adjacent pairs": text.pairing == "adjacent",
            "an angle for each channel": text.per_channel,
            "gates": text.is_gated,
        }
    )


def table(rows: list[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page() -> str:
    mla = [
        (
            ", ".join([name, *(alias for alias, home in ALIASES.items() if home == name)]),
            of_mla(family),
            "Yes" if family.fits_pages else "Refused",
            "On latenta" * (name in MROPE_FAMILIES),
        )
        for name, family in FAMILIES.items()
    ]
    texts = {name: family.text for name, family in MROPE_FAMILIES.items() if family.text}
    return PAGE.format(
        mla=table([*mla]),
        towers=", ".join(x for x in MROPE_FAMILIES if x not in texts and x not in FAMILIES),
        mrope=table([(name, of_mrope(text)) for name, text in texts.items()]),
        plain=table(
            [(x, "No" if y.norm_offset is None else "Yes") for x, y in PLAIN_FAMILIES.items()]
        ),
        refused=table([(name, why.capitalize()) for name, why in REFUSED.items()]),
    )


if __name__ == "__main__":
    print(page())
