"""Fine-tune SmolLM2 on padded batches of varying size, and compare the losses with eager attention on the CPU.

With `--tiny`, the script trains a random one-layer model with a byte tokenizer instead, and downloads nothing.
"""

import sys
from pathlib import Path

import torch
import torch_xla
import transformers

import pallas_aot

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPOCH_COUNT = 3
IGNORED_LABEL = -100  # Transformers excludes tokens with this label from the loss.
BATCHES = [
    ["A payload is what libtpu compiles.", "A target is a chip with a libtpu.", "A lock pins one revision."],
    ["A signature has the shapes, the dtypes and the static values of one call.", "A registry is data."],
]


def load_model(
    attention_implementation: str,
) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    """Return the model and its tokenizer."""
    model_class = transformers.AutoModelForCausalLM
    options = {"attn_implementation": attention_implementation, "dtype": torch.float32}
    if "--tiny" not in sys.argv:
        # With the Hub's kernels enabled, Transformers rejects `train()` on the xla device.
        model = model_class.from_pretrained(MODEL_NAME, use_kernels=False, **options)
        return model, transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    torch.manual_seed(0)
    attention_sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=384, intermediate_size=64, num_hidden_layers=1, **attention_sizes)
    return model_class.from_config(config, **options), transformers.ByT5Tokenizer()


def train_model(device: torch.device | str, attention_implementation: str) -> list[float]:
    """Train a new copy of the model on `device`, and return the loss of each step."""
    model, tokenizer = load_model(attention_implementation)
    model.to(device).train().tie_weights()  # Moving to the xla device unties the embeddings.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    losses = []
    for texts in BATCHES * EPOCH_COUNT:
        batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(device)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED_LABEL)
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    # This makes `attn_implementation="pallas_aot"` available in Transformers.
    pallas_aot.register_transformers(pallas_aot.load(Path(__file__).parent / "payloads"))
    kernel_losses = train_model(torch_xla.device(), "pallas_aot")
    eager_losses = train_model("cpu", "eager")
    print("step  kernels   eager")
    for step, (kernel_loss, eager_loss) in enumerate(zip(kernel_losses, eager_losses)):
        print(f"{step:4}  {kernel_loss:.6f}  {eager_loss:.6f}")
