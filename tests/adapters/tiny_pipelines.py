"""Real pipelines of diffusers with tiny random components."""

import sys

import diffusers
import tokenizers
import torch
import transformers

CLASSES = {
    "1.0-7B": diffusers.CosmosVideoToWorldPipeline,
    "2-2B": diffusers.Cosmos2VideoToWorldPipeline,
    "2.5-2B": diffusers.Cosmos2_5_PredictBasePipeline,
}
WIDTH = 16


class Guardrail(torch.nn.Module):
    """A stub of cosmos_guardrail's checker, whose `to` also returns None."""

    device, dtype = torch.device("cpu"), torch.float32
    blocks_videos = False

    def to(self, device=None, dtype=None):
        pass

    def check_text_safety(self, prompt):
        return "unsafe" not in prompt

    def check_video_safety(self, frames):
        return None if self.blocks_videos else frames


def install_guardrail(monkeypatch):
    for pipeline in CLASSES.values():
        monkeypatch.setattr(sys.modules[pipeline.__module__], "CosmosSafetyChecker", Guardrail)


def _build_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "?": 1, "left": 2, "right": 3}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[-1].content[0].text }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", chat_template=template)


def _build_text_encoder(variant):
    if variant != "2.5-2B":
        config = transformers.T5Config(vocab_size=4, d_model=WIDTH, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
        return transformers.T5EncoderModel(config)
    text = {
        "vocab_size": 4, "hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None,
        "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4},
    }  # fmt: skip
    vision = {"depth": 1, "hidden_size": WIDTH, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def save_pipeline(variant, directory):
    torch.manual_seed(0)
    if variant == "1.0-7B":
        channel_count, scheduler = 4, diffusers.EDMEulerScheduler(final_sigmas_type="sigma_min")
        vae = diffusers.AutoencoderKLCosmos(
            latent_channels=channel_count, encoder_block_out_channels=(8,) * 4, decode_block_out_channels=(8,) * 4,
            num_layers=1, latents_mean=None, latents_std=None,
        )  # fmt: skip
    else:
        channel_count, vae = 16, diffusers.AutoencoderKLWan(base_dim=3, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1)
        flow = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
        scheduler = flow if variant == "2-2B" else diffusers.UniPCMultistepScheduler()
    transformer = diffusers.CosmosTransformer3DModel(
        in_channels=channel_count + 1, out_channels=channel_count, num_attention_heads=2, attention_head_dim=16,
        num_layers=1, text_embed_dim=WIDTH, adaln_lora_dim=4,
    )  # fmt: skip
    pipeline = CLASSES[variant](
        _build_text_encoder(variant), _build_tokenizer(), transformer, vae, scheduler, Guardrail()
    )
    pipeline.register_modules(safety_checker=None)  # the published repositories have none
    pipeline.save_pretrained(directory)
    return directory


def build_wan(pipeline_class=diffusers.WanImageToVideoPipeline):
    torch.manual_seed(0)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, out_channels=16, text_dim=WIDTH, freq_dim=8, ffn_dim=8,
        num_layers=1, in_channels=16 if pipeline_class is diffusers.WanVideoToVideoPipeline else 36,
    )  # fmt: skip
    return pipeline_class(
        tokenizer=_build_tokenizer(), text_encoder=_build_text_encoder("2-2B").eval(), transformer=transformer,
        vae=diffusers.AutoencoderKLWan(base_dim=3, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    )  # fmt: skip


def build_ltx(pipeline_class=diffusers.LTXImageToVideoPipeline):
    torch.manual_seed(0)
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=8, out_channels=8, num_attention_heads=2, attention_head_dim=8, cross_attention_dim=16,
        num_layers=1, caption_channels=WIDTH,
    )  # fmt: skip
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=8, block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 5, patch_size=1,
    )  # fmt: skip
    return pipeline_class(
        tokenizer=_build_tokenizer(), text_encoder=_build_text_encoder("2-2B").eval(), transformer=transformer,
        vae=vae, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )  # fmt: skip
