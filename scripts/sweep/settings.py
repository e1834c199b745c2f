"""The sizes of a tiny model, by the names that configurations give them."""

import re
from typing import Any

VOCABULARY = 128
WIDTH = 64
HEAD = 16
# The first pattern that matches a name gives its size. No size is made larger than its default.
SIZES = {
    r"(src_|tgt_|decoder_|unpadded_|shape_|pronunciation_|t2u_|char_|unit_hifi_gan_)?vocab_size(_per_layer_input)?": (
        VOCABULARY
    ),
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|codebook_size|num_embeddings": VOCABULARY,
    r"(swa_|linear_)?num_(key_value|kv|key)_heads|num_query_groups": 2,
    # With fewer, the scores of tokens would often tie at zero, and which of them are chosen is not defined.
    r"index(er)?_n_heads": 32,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"\w*(attention|num|n|value|resampler)_heads|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"\w*head_dim|d_kv|d_head|dim_head|kv_channels|mamba_d_head|mamba_headdim|attention_head_size": HEAD,
    r"\w*(lora_rank|lowrank|adapter_rank|laurel_rank)": HEAD,
    r"mamba_d_state|(ssm_)?state_size|(mamba_dt|time_step)_rank|(mamba_)?chunk_size|split_ngram_parts": 8,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 32,
    r"share_expert_dim|moe_hidden_size|prompt_mid_dim": 32,
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_size)|d_model|n_embd|emb_dim|embedding_dim": WIDTH,
    r"word_embed_proj_dim|lru_width|projection_dim|projector_(in|out)put_dim|hidden_size_global": WIDTH,
    r"(output|base|latent)_channels|(vision_)?output_dim|adapter_(in|out)_dim|upsample_initial_channel": WIDTH,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|n_group|n_groups|num_expert_group|o_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    # Shorter than the judge's texts.
    r"sliding_window(_size)?|attention_chunk_size|attention_window(_size)?|local_attention|local_radius": 6,
    r"index_topk|indexer_budget": 8,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 512,
    r"image_size|resolution": 32,
    r"patch_size": 8,
    r"insert_layer_id": 0,
    r"num_query_tokens|mm_tokens_per_image": 4,
    r"pos_emb_(height|width)|posemb_grid_size": 4,
    r"position_embedding_size|mm_posemb_size|output_proj_dims|post_conv_\w+_channels": WIDTH,
}
# The same for processors, where a setting does not follow from the model.
PROCESSOR_SIZES = {
    "max_patches": 4,
    "max_crops": 4,
    "max_tiles": 2,
    "max_num_tiles": 4,
    "tile_size": 32,
    "scale_resolution": 64,
    "max_slice_nums": 1,
    "overlap_margins": [1, 1],
    "max_soft_tokens": 70,
    "min_image_tokens": 4,
    "max_image_tokens": 24,
    "min_num_patches": 16,
    "max_num_patches": 96,
    "min_pixels": 16 * 16,
    "max_pixels": 64 * 96,
}
PROCESSOR_SETTINGS: dict[str, dict[str, Any]] = {
    "Inkling2ImageProcessor": {"size": {"height": 16, "width": 16}},
    "InklingImageProcessor": {"size": {"height": 8, "width": 8}, "rescale_image_max_upscaled_long_edge": 48},
    "Pix2StructImageProcessor": {"max_patches": 24, "patch_size": {"height": 16, "width": 16}},
}
SECONDS_OF_A_WINDOW = 2
# As many frames as a tower for sounds has in such a window.
WINDOW = {"max_source_positions": 50 * SECONDS_OF_A_WINDOW}
# Sizes without a default.
UNSET_SIZES = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}
# The first that a configuration has is the one that its lists go by.
LAYER_COUNTS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "layers",
    "depth",
    "num_blocks",
    "encoder_layers",
    "decoder_layers",
    "num_encoder_layers",
    "num_decoder_layers",
    "num_global_layers",
    "num_layers_per_stack",
    "conf_num_hidden_layers",
    "speech_encoder_layers",
    "t2u_encoder_layers",
    "t2u_decoder_layers",
)
# Lists of the layers that have some trait.
LAYER_NUMBERS = re.compile(
    r"\w+_(idxs|indexes|indices|layer_ids)|(moe|mlp_only|cross_attention|index|rope_scaling|spatial_target)_layers"
)
# Where the sizes above do not fit each other, or the default lacks a kind of layer that the published models have.
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
SHARED_CACHE = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}


def _sections(*sections: int) -> dict[str, Any]:
    """How a model with three-axis positions deals its frequencies out, if its default has no such key."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


CANVASES = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]}
# A picture's code stands for a token of its own, in which the letters are its digits.
CODES = {"vocabulary_map": {"<image>": 127} | {f"IMGIMG{chr(ord('A') + code)}Z": 100 + code for code in range(8)}}
SETTINGS: dict[str, dict[str, Any]] = {
    "audioflamingo3_encoder": WINDOW,
    "chameleon": CODES,
    "chameleon_vqgan": {"num_embeddings": 8, "base_channels": 32, "channel_multiplier": [1, 2, 1], "num_res_blocks": 1},
    "fast_vlm": {
        "vision_config": {
            "architecture": "fastvit_mci3",
            "hidden_size": 2 * WIDTH,
            "model_args": {"inference_mode": True, "embed_dims": [8, 8, 16, 32, WIDTH], "layers": [1] * 5},
        }
    },
    "florence_vision": {
        **{"depths": [1, 1], "embed_dim": [16, 32], "num_heads": [2, 4], "num_groups": [2, 4], "window_size": 4},
        **{"patch_size": [7, 3], "patch_stride": [4, 2], "patch_padding": [3, 1], "patch_prenorm": [False, True]},
    },
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2, "max_img_size": 128}},
    "perception_lm": {
        "vision_config": {
            "architecture": "vit_pe_core_large_patch14_336",
            "model_args": {"embed_dim": WIDTH, "img_size": 32, "patch_size": 8, "depth": 2, "num_heads": 4},
        }
    },
    "glmasr_encoder": {"intermediate_size": 4 * WIDTH},
    "granite4_vision": CANVASES,
    "llava_next": CANVASES,
    "llava_next_video": CANVASES,
    "llava_onevision": CANVASES,
    "moss_transcribe_diarize_audio": WINDOW,
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo2_vision": {"image_size": [32, 32], "num_position_embeddings": 16},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_vision": {"image_size": [32, 32], "num_position_embeddings": 16},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {"out_hidden_size": 4 * WIDTH},
    "muse_spark_audio": {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "num_hidden_layers": 4},
    "omniasr_audio": {"conv_dim": [16] * 7},
    "pix2struct_vision_model": {"patch_embed_hidden_size": 3 * 16 * 16},
    "qwen2_audio_encoder": WINDOW,
    "qwen3_asr_encoder": {"n_window_infer": 100},
    "qwen2_5_omni_text": _sections(2, 3, 3),
    "voxtral_encoder": WINDOW | {"intermediate_size": 4 * WIDTH},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {
        "rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": [SLIDING, FULL, SLIDING],
    },
    "dots3_note_audio_encoder": {"adapter_input_size": WIDTH},
    "dots3_note_text": {
        **dict.fromkeys(["head_dim", "swa_head_dim", "swa_v_head_dim", "swa_kv_lora_rank", "swa_q_lora_rank"], HEAD),
        **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], 4),
        "swa_qk_nope_head_dim": 8,
    },
    "ernie4_5_vl_moe_text": _sections(3, 3, 2) | {"moe_intermediate_size": [32, 16]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": SHARED_CACHE | {"activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": SHARED_CACHE | {"global_head_dim": 2 * HEAD},
    "glm4v_moe_text": _sections(1, 1, 2),
    "glm4v_text": _sections(2, 3, 3),
    "glm5_next_text": {"index_kpool": 4},
    "glm_ocr_text": _sections(2, 3, 3),
    "granitemoehybrid": {"layer_types": [LINEAR, FULL]},
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 2},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD, "num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": _sections(2, 2, 2, 2) | {"head_dim": HEAD},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "index_layers": [1],
        "mlp_only_layers": [0],
        "index_num_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", FULL], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", FULL]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": HEAD},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl_text": _sections(2, 3, 3),
    "qwen2_5_vl_text": _sections(2, 3, 3),
    "qwen2_5_vl_vision": {"window_size": 32},
    "qwen2_vl_text": _sections(2, 3, 3),
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p5": {"sliding_window": 6},
    "vipllava": {"vision_feature_layer": [-2, 0]},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": [LINEAR, "hybrid", "hybrid"], "attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
}
# Towers that published models have, and the default lacks.
TOWERS = {"gemma4": ["vision_config"], "gemma4_unified": ["vision_config"]}
