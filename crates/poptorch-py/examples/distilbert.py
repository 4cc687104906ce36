"""Fine-tunes DistilBERT, unchanged from Hugging Face, to tell praise from complaint. It needs `transformers`.

The sentences are made from templates. Those that it is scored on use adjectives that it was not trained on.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import TensorDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import poptorch

TEMPLATES = ["the {1} was {0}", "what a {0} {1}", "i found the {1} really {0}", "a truly {0} {1} from start to end"]
THINGS = ["film", "meal", "book", "concert", "hotel", "lecture"]
TRAINED_ON = (["awful", "boring", "bad", "dreadful"], ["great", "lovely", "good", "superb"])
HELD_OUT = (["terrible", "dull"], ["wonderful", "excellent"])


def sentences(tokenizer: Any, adjectives: Sequence[Sequence[str]]) -> TensorDataset:
    words = [(word, label) for label, group in enumerate(adjectives) for word in group]
    pairs = [(text.format(word, thing), label) for word, label in words for text in TEMPLATES for thing in THINGS]
    # Shapes are static, so every sentence is padded to one length.
    tokens = tokenizer([text for text, _ in pairs], padding="max_length", max_length=16, return_tensors="pt")
    return TensorDataset(tokens["input_ids"], tokens["attention_mask"], torch.tensor([label for _, label in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name or a folder")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--save", metavar="FOLDER", help="where to write the trained model")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)

    options = poptorch.Options()
    loader = poptorch.DataLoader(options, sentences(tokenizer, TRAINED_ON), batch_size=16, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=args.epochs * len(loader))
    trainer = poptorch.trainingModel(model.train(), options, optimizer)
    for epoch in range(1, args.epochs + 1):
        losses = []
        for ids, mask, labels in loader:
            losses.append(trainer(input_ids=ids, attention_mask=mask, labels=labels).loss.item())
            schedule.step()
            trainer.setOptimizer(optimizer)
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

    ids, mask, labels = sentences(tokenizer, HELD_OUT).tensors
    scores = poptorch.inferenceModel(model.eval())(input_ids=ids, attention_mask=mask).logits
    print(f"accuracy {(scores.argmax(1) == labels).float().mean():.3f}")
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
