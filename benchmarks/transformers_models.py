"""Architectures of transformers with random weights, shrunk by one rule and called with a padded batch of two.

Nobody picked the names. FIRST is every other one of those that the rule shrinks to 5 M weights or fewer, and SECOND
the rest of those that have one configuration and run in PyTorch.
"""

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, BertModel  # noqa: F401 (a model's imports are paid once, before forking)

FIRST = """
aimv2_vision_model apertus arcee axk2 bamba beam bert big_bird biogpt blenderbot bloom chinese_clip_vision_model
clip_vision_model cohere2 convbert ctrl data2vec-audio data2vec-vision deberta-v2 deepseek_v4 diffllama
dinov2_with_registers distilbert dory dpr embedding_gemma2_text ernie4_5 esmc exaone exaone_moe falcon_h1 flaubert flint
gemma gemma3_text glm glm4_moe glm_moe_dsa gpt-sw3 gpt_bigcode gpt_neox_japanese granite granite_swa granitemoe_swa
granitemoeshared helium hrm_text hy_v3 hy_v4_vl_text ibert imagegpt inkling2_text internlm3 iquestcoder jamba
jina_embeddings_v3 laguna layoutlm lfm2 llama longformer m2m_100 marian mbart mellum minicpm5_moe minimax_m2 ministral3
mistral_large4_text mlcd mobilebert modernbert-decoder molmo3_text mra muse_glimmer_text mvp nemotron_h nllb-moe
nystromformer olmo2 olmo_hybrid openai-gpt opt pegasus persimmon phi3 pixio plbart pvt_v2 qwen2 qwen3 qwen3_5_text
qwen3_next qwen3_vl_text qwen4_moe_text radio rembert roberta-prelayernorm rwkv sam_hq_vision_model sarvam_mla seed_oss
sew siglip_vision_model solar_open squeezebert starcoder2 t5 tipsv2_text_model ultrabert unispeech vaultgemma vit vitdet
wav2vec2-conformer xglm xlm-roberta xlnet yolos zaya
""".split()
SECOND = """
afmoe albert apertus1p5_text aria_text bailing_hybrid bart beit bert-generation bigbird_pegasus bitnet
blenderbot-small camembert clip_text_model cohere cohere2_moe cpmant cwm data2vec-text deberta deepseek_v32 deit
dinov2 dinov3_vit doge dots3_note_text electra ernie ernie4_5_moe eurobert exaone4 falcon falcon_mamba flex_olmo fnet
gemma2 gemma4_unified_text glm4 glm4_moe_lite glpn gpt2 gpt_neox gpt_oss granite_docling_text granitemoe
granitemoehybrid gte higgs_audio_v2 hubert hy_v4 hyperclovax ijepa inkling2_loop_text inkling_text internvl_vision
jais2 jetmoe kolibri1 lara_mini led lfm3 llama4_text longt5 mamba markuplm megatron-bert minicpm3 minimax
minimax_m3_vl_text mistral mixtral mlcd_vision_model mobilenet_v1 mobilenet_v2 mobilevit modernbert molmo2_text mpnet
mt5 muse_spark_text nanochat neomme nomic_bert olmo olmo3 olmoe openai_privacy_filter param2moe pegasus_x phi phimoe
pixtral prophetnet qianfan_ocr_vision qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_vl_moe_text qwen4_exp_text qwen4_text
recurrent_gemma roberta roformer sam3_vit_model sam_vision_model sarvam_moe segformer sew-d smollm3 splinter stablelm
swiftformer switch_transformers tapas tipsv2_vision_model umt5 unispeech-sat visual_bert vit_mae vit_msn wav2vec2
wavlm xlm xlm-roberta-xl xlstm yoso
""".split()
NAMES = FIRST + SECOND
SMALL = {
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim",
    128: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff n_inner hidden_dim dim_ff ffn_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    16: "head_dim d_kv mamba_d_state ssm_state_size state_size linear_key_head_dim linear_value_head_dim",
    8: "chunk_size mamba_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_experts_per_tok",
    256: "vocab_size max_position_embeddings n_positions",
}
_ODD = {64: 96, 128: 200, 32: 48, 16: 24}  # widths that fill no whole tile
_RIGHT_PADDED = [[1] * 16, [1] * 11 + [0] * 5]
_LEFT_PADDED = [[0] * padding + [1] * (13 - padding) for padding in (4, 0, 10)]


def shrunk(name, is_odd):
    config = AutoConfig.for_model(name)
    given = config.to_dict()
    changes = {
        key: _ODD.get(size, size) if is_odd else size
        for size, keys in SMALL.items()
        for key in keys.split()
        if type(given.get(key)) is int and given[key] > size
    }
    changes |= {
        key: 1 for key in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id") if given.get(key)
    }
    changes |= {key: value for key, value in {"initializer_range": 0.1, "use_cache": False}.items() if key in given}
    if type(given.get("image_size")) is int and type(given.get("patch_size")) is int and "window_size" not in given:
        changes["image_size"] = (5 if is_odd else 4) * given["patch_size"]
    return AutoConfig.for_model(name, **changes)


class Called(nn.Module):
    """Calls by keyword, and returns the first output."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def make(name, is_odd=False):
    """With `is_odd` the widths and lengths are others, the batch is three, and the padding is on the left."""
    config, batch = shrunk(name, is_odd), 3 if is_odd else 1
    model = AutoModel.from_config(config, dtype=torch.float32).eval()
    if model.main_input_name == "input_ids":
        mask = torch.tensor(_LEFT_PADDED if is_odd else _RIGHT_PADDED)
        inputs = {"input_ids": torch.randint(4, min(config.vocab_size, 200), mask.shape), "attention_mask": mask}
    elif model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 64)
        side = side if isinstance(side, int) and hasattr(config, "patch_size") else 64
        inputs = {"pixel_values": torch.randn(batch, getattr(config, "num_channels", 3), side, side)}
    else:
        inputs = {"input_values": torch.randn(batch, 2000)}
    if config.is_encoder_decoder and "input_ids" in inputs:
        inputs["decoder_input_ids"] = torch.randint(4, 200, (len(mask), 7 if is_odd else 8))
    return Called(model, list(inputs)).eval(), tuple(inputs.values())
