"""One layer of DeepSeek V3.2's sparse attention over fp8 caches: python examples/sparse_layer.py

transformers' layer supplies the projections. Here they are appended, selected and attended to.
"""

from typing import Any

import torch
from transformers import DeepseekV32Config
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as modeling

import fatattn

PAGE_SIZE = 64


class SparseLayer:
    """The caches of one layer, for a batch of requests that grow together."""

    def __init__(self, layer: Any, batch: int, capacity: int) -> None:
        self.layer, self.length = layer, 0
        device, pages = layer.o_proj.weight.device, batch * -(-capacity // PAGE_SIZE)
        # An engine would hand out whichever pages are free.
        self.page_table = torch.randperm(pages, device=device).view(batch, -1)
        self.latents = torch.empty(pages, PAGE_SIZE, 656, dtype=torch.uint8, device=device)
        self.index_keys = torch.empty(pages, PAGE_SIZE, 132, dtype=torch.uint8, device=device)

    def __call__(self, x: torch.Tensor, rotary: Any) -> torch.Tensor:
        """Takes each request's next tokens, [batch, tokens, hidden_size]."""
        positions = self.length + torch.arange(x.shape[1], device=x.device)
        slots = self.page_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        self.length += x.shape[1]
        angles = rotary(x, positions[None])
        q_latent = self.layer.q_a_layernorm(self.layer.q_a_proj(x))
        self.indices = self.select(x, q_latent, angles, slots.flatten())
        return self.attend(x, q_latent, angles, slots.flatten())

    def select(self, x: Any, q_latent: Any, angles: Any, slots: Any) -> Any:
        indexer = self.layer.indexer
        q = indexer.wq_b(q_latent).unflatten(-1, (-1, 128))
        k = indexer.k_norm(indexer.wk(x))[:, :, None]
        q[..., :64], k[..., :64] = modeling.apply_rotary_pos_emb(
            q[..., :64], k[..., :64], *angles, unsqueeze_dim=2
        )
        fatattn.append_latent(k.view(-1, 128), self.index_keys, slots, cache_format="fp8_ds_index")
        # Each head's scale goes into its weight. A factor that all heads share changes no choice.
        scales = q.abs().amax(-1).float().clamp_min(1e-4) / 448
        return fatattn.select_keys(
            (q / scales[..., None]).to(torch.float8_e4m3fn),
            indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)) * scales,
            self.index_keys,
            top=indexer.index_topk,
            page_table=self.page_table,
            kv_lens=slots.new_full([len(x)], self.length),
        )

    def attend(self, x: Any, q_latent: Any, angles: Any, slots: Any) -> Any:
        layer, plain = self.layer, self.layer.qk_nope_head_dim
        q, q_rope = layer.q_b_proj(q_latent).unflatten(-1, (-1, plain + 64)).split([plain, 64], -1)
        latent, k_rope = layer.kv_a_proj_with_mqa(x).split([512, 64], -1)
        q_rope, k_rope = modeling.apply_rotary_pos_emb_interleave(
            q_rope, k_rope[:, :, None], *angles, unsqueeze_dim=2
        )
        fatattn.append_latent(
            layer.kv_a_layernorm(latent).view(-1, 512), self.latents, slots,
            k_rope=k_rope.view(-1, 64), cache_format="fp8_ds_mla",
        )  # fmt: skip
        # Keys and values are never expanded: their projections move to the query and the result.
        projections = layer.kv_b_proj.weight.view(layer.num_heads, -1, 512)
        out = fatattn.mla(
            torch.einsum("bthd,hdc->bthc", q, projections[:, :plain]), self.latents,
            q_rope=q_rope, scale=layer.scaling, indices=self.indices, cache_format="fp8_ds_mla",
        )  # fmt: skip
        return layer.o_proj(torch.einsum("bthc,hdc->bthd", out, projections[:, plain:]).flatten(2))


def small_model() -> Any:
    """One layer with random weights, and the caches' real sizes."""
    config = DeepseekV32Config(
        vocab_size=100, hidden_size=256, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=8, num_key_value_heads=8, q_lora_rank=128, index_n_heads=32,
        index_topk=64, initializer_range=0.08,
    )  # fmt: skip
    return modeling.DeepseekV32Model(config).eval()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = small_model().to(device, torch.bfloat16)
    layer = SparseLayer(model.layers[0].self_attn, batch=2, capacity=310)
    with torch.inference_mode(), fatattn.call_log() as log:
        for tokens in 300, 1, 1:
            layer(torch.randn(2, tokens, 256).to(device, torch.bfloat16), model.rotary_emb)
    print(log)


if __name__ == "__main__":
    main()
