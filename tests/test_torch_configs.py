"""A model by its config: its class, its inputs and its memory, against the real one's."""

import functools
import json

import huggingface_hub
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch_networks import Case

import memviz as mv
from memviz.frameworks.torch.growth import probes
from memviz.models import open_workload

LAYER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
LAYER |= {"num_attention_heads": 2}
TEXT = LAYER | {"vocab_size": 128, "num_key_value_heads": 2}
TOWER = LAYER | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
LLAVA = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER}
LLAVA |= {"image_token_index": 100, "vision_feature_layer": -1}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
WHISPER = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in SIDES.items()}
WHISPER |= {"vocab_size": 128, "d_model": 32, "max_source_positions": 200}
WHISPER |= {"pad_token_id": 0, "decoder_start_token_id": 2}
WAV2VEC = TEXT | {"conv_dim": [8], "conv_stride": [320], "conv_kernel": [400], "layerdrop": 0.0}
WAV2VEC |= {"num_conv_pos_embeddings": 3, "num_conv_pos_embedding_groups": 1, "mask_time_prob": 0.0}


@pytest.fixture(autouse=True)
def short_lengths(monkeypatch):
    """The search for the longest would take most of the time."""
    monkeypatch.setattr(probes, "_RUNGS", [32, 128])


def saved(folder, settings, file="config.json"):
    (folder / file).write_text(json.dumps(settings))
    return folder


def config_for(kind, settings):
    return {"model_type": kind.config_class.model_type, "architectures": [kind.__name__]} | settings


def opened(folder, settings, inputs=None, **options):
    return open_workload(saved(folder, settings), inputs, options)


def words(batch, length, image_tokens=0):
    """The last row is padded."""
    ids, mask = torch.randint(3, 90, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    ids[:, 2 : 2 + image_tokens], mask[-1, -3:] = 100, 0
    return {"input_ids": ids, "attention_mask": mask}


TASKS = {
    "XLMRobertaForSequenceClassification": (TEXT, lambda: words(5, 80), (5,)),
    "ViTForImageClassification": (
        LAYER | {"image_size": 96, "patch_size": 4},
        lambda: {"pixel_values": torch.randn(5, 3, 96, 96)},
        (5,),
    ),
    "WhisperForConditionalGeneration": (
        WHISPER,
        lambda: {"input_features": torch.randn(5, 80, 400), "use_cache": False},
        (5, 80),
    ),
    "Wav2Vec2ForCTC": (WAV2VEC, lambda: {"input_values": torch.randn(5, 160_000)}, (5, 80)),
    "LlavaForConditionalGeneration": (
        LLAVA,
        lambda: words(5, 80, 16) | {"pixel_values": torch.randn(5, 3, 32, 32), "use_cache": False},
        (5, 80),
    ),
}


@pytest.mark.parametrize("named", TASKS)
def test_a_config_grows_to_what_its_class_really_takes(tmp_path, named):
    """Whisper's length comes to equal its 80 bands, and LLaVA's rows keep one image each."""
    kind, (settings, inputs_of, labelled) = getattr(transformers, named), TASKS[named]
    model = kind(kind.config_class(**settings)).train()
    inputs = inputs_of() | {"labels": torch.ones(labelled, dtype=torch.int64)}
    has_length = "ViT" not in named
    graph = mv.trace(
        saved(tmp_path, config_for(kind, settings)), batch=2, length=48 * has_length or None
    )
    grown = graph.at(batch=5, length=80 if has_length else None)
    assert graph.parameters == sum(each.numel() for each in model.parameters())
    assert grown.inputs.keys() >= inputs.keys() - {"use_cache"}
    measured = Case(model, inputs, lambda output: output.loss).peak()
    assert mv.simulate(grown).peak_bytes == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "named", "built"),
    [
        ("bert", "BertModel", "BertModel"),
        ("bert", "BertForPreTraining", "BertForPreTraining"),
        ("bert", "BertForMultipleChoice", "BertForMultipleChoice"),
        ("bert", "BertForQuestionAnswering", "BertForQuestionAnswering"),
        ("xlm-roberta", "RobertaForTokenClassification", "XLMRobertaForTokenClassification"),
        ("llama", "LLaMAForCausalLM", "LlamaForCausalLM"),
        ("llama", "LlamaForSequenceClassification", "LlamaForSequenceClassification"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*without its loss")
def test_the_class_is_the_one_that_is_named_and_its_inputs_give_a_loss(
    tmp_path, kind, named, built
):
    shape = (2, 3, 12) if "Choice" in named else (2, 12)
    settings = TEXT | {"model_type": kind, "architectures": [named]}
    workload = opened(tmp_path, settings, {"input_ids": shape})
    assert type(workload.model).__name__ == built
    real = type(workload.model)(workload.model.config)
    output = real(**{n: e.clone() for n, e in workload.inputs.items()})
    assert (workload.loss(output) if workload.loss else output.loss).isfinite()


def test_the_weights_are_those_that_loading_the_checkpoint_gives(tmp_path):
    """As flan-t5's, it has a head of its own. In float16, one of its layers stays wide."""
    from safetensors.torch import save_file

    kind = transformers.T5ForConditionalGeneration
    settings = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    weights = {n: e.clone() for n, e in kind(kind.config_class(**settings)).state_dict().items()}
    weights["lm_head.weight"].normal_()
    save_file(weights, tmp_path / "model.safetensors")
    settings |= {"tie_word_embeddings": False, "dtype": "float16"}
    models = opened(tmp_path, config_for(kind, settings)).model, kind.from_pretrained(tmp_path)
    own, real = ({n: (e.shape, e.dtype) for n, e in each.named_parameters()} for each in models)
    assert own == real
    assert "lm_head.weight" in real


def test_a_classifier_trains_its_head_beside_its_adapters(tmp_path):
    import peft

    kind = transformers.BertForSequenceClassification
    adapted = opened(tmp_path, config_for(kind, TEXT), lora=4).model
    lora = peft.LoraConfig(r=4, task_type="SEQ_CLS")
    real = peft.get_peft_model(kind(kind.config_class(**TEXT)), lora)
    assert adapted.get_nb_trainable_parameters() == real.get_nb_trainable_parameters()


def test_patches_in_one_long_row_follow_the_batch_on_a_card(tmp_path):
    kind = transformers.Qwen2VLForConditionalGeneration
    rope = {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 1e4}
    tower = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "image_size": 56}
    settings = {"text_config": TEXT | {"rope_parameters": rope}, "vision_config": tower}
    folder = saved(tmp_path, config_for(kind, settings | {"image_token_id": 100}))
    graph = mv.trace(folder, batch=3, length=16, gpu="T4", training=False)
    assert graph.inputs["pixel_values"] == (3 * 4 * 4, 3 * 2 * 14 * 14)
    assert "its operators change with the batch" in graph.fixed_batch


def test_what_cannot_be_made_up_is_said(tmp_path):
    llava = config_for(transformers.LlavaForConditionalGeneration, LLAVA)
    assert "pixel_values" not in opened(tmp_path, llava, {"input_ids": (2, 8)}).inputs
    with pytest.warns(mv.PredictionWarning, match="on text alone"):
        unreadable = opened(tmp_path, llava | {"vision_feature_layer": 5})
    assert unreadable.name.endswith("on text alone")
    with pytest.warns(mv.PredictionWarning, match="without its loss"):
        opened(tmp_path, config_for(transformers.YolosForObjectDetection, LAYER))
    with pytest.raises(mv.ShapeError, match=r"takes past_values\. Give their shapes"):
        opened(tmp_path, {"model_type": "patchtst"})
    with pytest.raises(mv.ModelError, match="has no LlamaForRewards for the type 'llama'"):
        opened(tmp_path, TEXT | {"model_type": "llama", "architectures": ["LlamaForRewards"]})


def test_a_timm_name_takes_what_the_model_does(tmp_path):
    import timm

    model, x = timm.create_model("test_resnet"), torch.randn(8, 3, 160, 160)
    loss = functools.partial(functional.cross_entropy, target=torch.randint(1000, (8,)))
    predicted = mv.simulate(mv.trace("timm:test_resnet")).peak_bytes
    assert predicted == pytest.approx(Case(model, (x,), loss).peak(), rel=0.03)
    own = opened(tmp_path, {"architecture": "test_resnet", "num_classes": 3}).model
    assert own.get_classifier().out_features == 3
    with pytest.raises(mv.ModelError, match="Did you mean 'resnet50'"):
        mv.trace("timm:resnet500")


def test_a_pipeline_names_its_models_and_one_of_those_runs_on_its_inputs(tmp_path, monkeypatch):
    import diffusers

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [32], "cross_attention_dim": 16, "sample_size": 8}
    sizes |= {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 40}
    real = diffusers.UNet2DConditionModel(**blocks, **sizes, addition_embed_type="text_time")
    real.save_config(tmp_path / "unet")
    parts = {"unet": ["diffusers", "UNet2DConditionModel"], "scheduler": ["diffusers", "DDIM"]}
    saved(tmp_path, {"_class_name": "StableDiffusionXLPipeline", **parts}, "model_index.json")

    def download(_, file):
        if not (tmp_path / file).exists():
            absent = huggingface_hub.errors.RemoteEntryNotFoundError
            raise absent.__new__(absent)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for name in (tmp_path, "hf:some/pipeline"):
        with pytest.raises(mv.ModelError, match=r"several models.* to its name: /unet\.$"):
            mv.trace(name)
    workload = open_workload("hf:some/pipeline/unet", None, {})
    assert workload.model.num_parameters() == real.num_parameters()
    inputs = torch.utils._pytree.tree_map(
        lambda e: torch.ones_like(e, device="cpu"), workload.inputs
    )
    assert real(**inputs).sample.shape == (8, 4, 8, 8)


class Guarded(nn.Linear):
    """As DETR and T5 are against overflow."""

    def forward(self, x):
        y = super().forward(x)
        if not torch.isfinite(y).all() or torch.isinf(y).any() or torch.isnan(y).any():
            y = y.clamp(-1, 1)
        return y


def test_a_check_for_overflow_finds_none():
    kinds = {each.kind for each in mv.trace(Guarded(4, 4), {"x": (2, 4)}).operators}
    assert "isnan" in kinds
    assert "clamp" not in kinds


def test_a_librarys_wrapped_cache_is_not_left_with_fake_tensors():
    settings = LAYER | {"image_size": 16, "patch_size": 8}
    model = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**settings))
    mv.trace(model, (x := torch.randn(2, 3, 16, 16),))
    assert type(model(x).last_hidden_state) is torch.Tensor


def test_a_dtype_that_only_a_part_names_is_the_models(tmp_path):
    """As in Qwen3-VL's config."""
    kind = transformers.LlavaForConditionalGeneration
    settings = LLAVA | {"text_config": LLAVA["text_config"] | {"dtype": "bfloat16"}}
    model = opened(tmp_path, config_for(kind, settings)).model
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


def test_no_layer_is_skipped_by_chance(tmp_path):
    settings = config_for(transformers.Wav2Vec2ForCTC, WAV2VEC | {"layerdrop": 0.9})
    graph = mv.trace(saved(tmp_path, settings), {"input_values": (2, 4000), "labels": (2, 4)})
    assert any("attention" in each.name for each in graph.operators)


def test_a_shape_is_never_dropped_for_its_name(tmp_path):
    settings = config_for(transformers.BertForMaskedLM, TEXT)
    inputs = mv.trace(saved(tmp_path, settings), {"x": (2, 12)}).inputs
    assert (inputs["input_ids"], "x" in inputs) == ((2, 12), False)
    with pytest.raises(mv.ShapeError, match=r"no input 'lables'\. Did you mean 'labels'"):
        opened(tmp_path, settings, {"input_ids": (2, 12), "lables": (2, 12)})


def test_the_rest_follows_the_shapes_that_are_given(tmp_path):
    llava = config_for(transformers.LlavaForConditionalGeneration, LLAVA)
    inputs = opened(tmp_path, llava, {"pixel_values": (4, 3, 32, 32), "input_ids": (2, 60)}).inputs
    assert (inputs["input_ids"] == 100).sum(1).tolist() == [2 * 16] * 2
    bart = config_for(transformers.BartForConditionalGeneration, WHISPER)
    inputs = opened(tmp_path, bart, {"input_ids": (2, 60), "decoder_input_ids": (2, 9)}).inputs
    assert inputs["labels"].shape == (2, 9)


def test_sizes_are_found_under_their_other_names(tmp_path):
    decoder = opened(tmp_path, config_for(transformers.WhisperForCausalLM, WHISPER))
    assert decoder.inputs["input_ids"].shape == (8, 448)
    timms = {"architecture": "test_resnet", "pretrained_cfg": {"input_size": [3, 96, 96]}}
    wrapped = config_for(transformers.TimmWrapperForImageClassification, timms | {"num_classes": 3})
    assert opened(tmp_path, wrapped).inputs["pixel_values"].shape == (8, 3, 96, 96)
    gray = opened(tmp_path, timms | {"model_args": {"in_chans": 1}})
    assert gray.inputs["x"].shape == (8, 1, 96, 96)


def test_a_stand_in_for_a_repositorys_own_class_is_said(tmp_path):
    own = {"architectures": ["GatedForMaskedLM"], "auto_map": {"AutoModel": "m.GatedForMaskedLM"}}
    with pytest.warns(mv.PredictionWarning, match="traced as BertForMaskedLM, whose layers may"):
        opened(tmp_path, TEXT | own | {"model_type": "bert"})


def test_errors_say_what_to_give(tmp_path):
    with pytest.raises(mv.ModelError, match=r"give 'hf:timm/resnet18\.a1_in1k'"):
        mv.trace("timm:hf-hub:timm/resnet18.a1_in1k")
    pixart = {"_class_name": "PixArtTransformer2DModel", "num_layers": 1, "caption_channels": 8}
    with pytest.raises(mv.ShapeError, match=r"added_cond_kwargs.* Give their shapes"):
        opened(tmp_path, pixart)


def test_a_joined_encoder_and_decoder_gets_the_tokens_that_shift_its_labels(tmp_path):
    """TrOCR's config has them only in its decoder."""
    decoder = TEXT | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
    parts = {"encoder": TOWER | {"model_type": "vit"}, "decoder": decoder}
    workload = opened(tmp_path, config_for(transformers.VisionEncoderDecoderModel, parts))
    real = type(workload.model)(workload.model.config)
    labels = workload.inputs["labels"].clone()
    assert real(torch.randn(8, 3, 32, 32), labels=labels).loss.isfinite()


def test_a_ctc_loss_on_a_card_saves_its_table_of_alignments():
    class Transcriber(torch.nn.Linear):
        def forward(self, sound, text):
            scores = super().forward(sound).log_softmax(-1).transpose(0, 1)
            lengths = torch.full((len(sound),), sound.shape[1]), (text > 0).sum(1)
            return functional.ctc_loss(scores, text, *lengths)

    inputs = torch.randn(4, 200, 16), torch.ones(4, 30, dtype=torch.long)
    graph = mv.trace(Transcriber(16, 32), inputs, gpu="T4", length_axis={"sound": 1})
    assert (4, 200, 2 * 30 + 1) in list(mv.simulate(graph).at_peak()["shape"])
