"""Real architectures, each exported or downloaded as its users would, with inputs for it."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torchvision
from torch import nn
from torch.nn import functional as F


@dataclass
class Exported:
    """`make` gives a module and its inputs by name. `exporters` leaves out one that fails on it."""

    make: object
    exporters: tuple = ("dynamo", "torchscript")

    def write(self, folder, exporter):
        torch.manual_seed(0)
        model, inputs = self.make()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                model.eval(),
                tuple(inputs.values()),
                folder / "model.onnx",
                input_names=list(inputs),
                dynamo=exporter == "dynamo",
                verbose=False,
            )
        return {name: value.numpy() for name, value in inputs.items()}


@dataclass
class Downloaded:
    """A file from Hugging Face. `make` gives its inputs by name."""

    repository: str
    file: str
    make: object
    exporters: tuple = ("downloaded",)

    def write(self, folder, _):
        from huggingface_hub import hf_hub_download

        torch.manual_seed(0)
        (folder / "model.onnx").symlink_to(hf_hub_download(self.repository, self.file))
        return {name: np.asarray(value) for name, value in self.make().items()}


class Calling(nn.Module):
    """A model with the way to call it, which turns keywords and structured results into plain tensors."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def with_statistics(model, x):
    """With their default statistics, batch norms let a deep net's signal die out."""
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    with torch.no_grad():
        model(torch.cat([x, torch.randn_like(x)]))
    return model


def vision(name, size=224, call=lambda model, x: model(x), **options):
    model, x = torchvision.models.get_model(name, **options), torch.randn(1, 3, size, size)
    if name.startswith("vit"):
        # It starts at zero, which would make every output equal.
        nn.init.normal_(model.heads.head.weight, std=0.02)
    return Calling(with_statistics(model, x), call), {"x": x}


def detector(name, **options):
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=4, **options)
    x = torch.rand(1, 3, 160, 160)
    with_statistics(model.backbone, x)
    return Calling(model, lambda model, x: tuple(model(x)[0].values())), {"x": x}


def text(model, length=24, **keywords):
    ids = torch.randint(3, model.config.vocab_size, (1, length))
    mask = (torch.arange(length) < length - 3).long()[None]
    call = Calling(model, lambda model, ids, mask: model(input_ids=ids, attention_mask=mask, **keywords)[0])
    return call, {"ids": ids, "mask": mask}


def configured(kind, **settings):
    """A Hugging Face architecture at a small size, with random weights."""
    from transformers import AutoConfig, AutoModel

    small = dict(vocab_size=500, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128)
    return AutoModel.from_config(AutoConfig.for_model(kind, **small | settings))


def pretrained(name, kind="AutoModel"):
    import transformers

    return getattr(transformers, kind).from_pretrained(name)


def bert(width, layers):
    sizes = dict(hidden_size=width, num_hidden_layers=layers, num_attention_heads=12, intermediate_size=4 * width)
    return text(configured("bert", vocab_size=30522, **sizes), 128)


def timm_model(name, size=224, **options):
    import timm

    model, x = timm.create_model(name, **options), torch.randn(1, 3, size, size)
    return model if options.get("pretrained") else with_statistics(model, x), {"x": x}


def first(model, **inputs):
    return Calling(model, lambda model, *values: model(**dict(zip(inputs, values, strict=True)))[0]), inputs


def t5():
    model, ids = pretrained("google-t5/t5-small"), torch.randint(3, 32000, (1, 12))
    call = Calling(model, lambda model, a, b: model(input_ids=a, decoder_input_ids=b, use_cache=False)[0])
    return call, {"source": ids, "target": ids[:, :7].clone()}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(300, 32), nn.Linear(48, 9)
        self.lstm = nn.LSTM(32, 40, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(80, 48, batch_first=True)

    def forward(self, ids):
        return self.tags(self.gru(self.lstm(self.words(ids))[0])[0]).log_softmax(-1)


class UNet(nn.Module):
    """With a spatial transformer in front."""

    def __init__(self):
        super().__init__()
        self.locate = nn.Linear(3, 6)
        self.down = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1, padding_mode="reflect"), nn.InstanceNorm2d(16), nn.SiLU())
        self.bottom = nn.Sequential(nn.Conv2d(16, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.ELU())
        self.up, self.out = nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.Conv2d(32, 12, 3, padding=1)

    def forward(self, x):
        theta = 0.2 * self.locate(x.mean((2, 3))).view(-1, 2, 3) + torch.eye(2, 3)
        x = F.grid_sample(x, F.affine_grid(theta, x.shape, align_corners=False), align_corners=False)
        skip = self.down(x)
        y = F.pixel_shuffle(self.out(torch.cat([skip, self.up(self.bottom(skip))], 1)), 2)
        return F.interpolate(y, scale_factor=1.5, mode="bicubic")


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, edges):
        for layer in self.layers:
            targets = edges[1, :, None].expand(-1, 16)
            x = F.normalize(x.scatter_add(0, targets, layer(x)[edges[0]]).relu(), dim=1)
        return torch.einsum("nd,md->nm", x, x).topk(5).values.cumsum(1)


def sentence(length):
    ids = torch.randint(1000, 30000, (2, length))
    mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}


def phonemes():
    # With both noise scales at zero, the speech is the same every time.
    scales = np.array([0, 1, 0], np.float32)
    return {"input": torch.randint(3, 100, (1, 21)), "input_lengths": np.array([21]), "scales": scales}


MODELS = {
    "resnet18": Exported(lambda: vision("resnet18")),
    "resnet50": Exported(lambda: vision("resnet50")),
    "mobilenet-v2": Exported(lambda: vision("mobilenet_v2")),
    "minilm": Exported(lambda: bert(384, 6)),
    "bert-base": Exported(lambda: bert(768, 12)),
    "vit-b16": Exported(lambda: vision("vit_b_16")),
    "all-MiniLM-L6-v2": Downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", lambda: sentence(17)),
    "distilgpt2": Exported(lambda: text(pretrained("distilbert/distilgpt2", "AutoModelForCausalLM"), use_cache=False)),
    "timm-resnet18": Exported(lambda: timm_model("resnet18.a1_in1k", pretrained=True)),
    "whisper-encoder": Exported(
        lambda: first(pretrained("openai/whisper-tiny").encoder, input_features=torch.randn(1, 80, 3000))
    ),
    "piper-speech": Downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", phonemes),
    "lstm-gru-tagger": Exported(lambda: (Tagger(), {"ids": torch.randint(300, (3, 40))})),
    "unet": Exported(lambda: (UNet(), {"x": torch.randn(2, 3, 48, 64)})),
    "graph-net": Exported(lambda: (GraphNet(), {"x": torch.randn(50, 16), "edges": torch.randint(50, (2, 300))})),
    "faster-rcnn": Exported(
        lambda: detector("fasterrcnn_mobilenet_v3_large_320_fpn", box_detections_per_img=10), ("torchscript",)
    ),
    "lraspp": Exported(
        lambda: vision("lraspp_mobilenet_v3_large", 128, lambda model, x: model(x)["out"], weights_backbone=None)
    ),
    "swin": Exported(lambda: vision("swin_t", 128)),
    "shufflenet": Exported(lambda: vision("shufflenet_v2_x0_5", 128)),
    "convnext-v2": Exported(lambda: timm_model("convnextv2_atto", 96)),
    "llama": Exported(lambda: text(configured("llama", num_key_value_heads=2), use_cache=False)),
    "deberta": Exported(lambda: text(configured("deberta-v2", relative_attention=True, pos_att_type=["c2p", "p2c"]))),
    "mamba": Exported(lambda: text(configured("mamba"), 8, use_cache=False), ("dynamo",)),
    "t5-small": Exported(t5, ("torchscript",)),
    "wav2vec2": Exported(lambda: first(configured("wav2vec2", conv_dim=[32] * 7), input_values=torch.randn(1, 8000))),
}
