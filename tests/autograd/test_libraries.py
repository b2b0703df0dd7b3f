"""Real training loops, and the libraries that people write them with."""

import copy

import peft
import pytest
import torch
import transformers
from autograd.checks import compare, follows_eager
from torch import nn, optim

import torchwick


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("style", ["compiled model", "across calls", "in one call"])
def test_gradient_accumulation(style):
    def scenario(wrap):
        net = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 1))
        optimizer = optim.SGD(net.parameters(), 0.1)
        model = wrap(net) if style == "compiled model" else net

        def part(x, is_last):
            (model(x).square().mean() / 3).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()

        def step(xs):
            for number, x in enumerate(xs):
                part(x, number == 2)

        part = wrap(part) if style == "across calls" else part
        step = wrap(step) if style == "in one call" else step
        for _ in range(3):
            step(torch.randn(3, 5, 4))
        return dict(net.state_dict())

    compare(scenario, most_compiles=3 if style == "across calls" else 1)


@follows_eager(most_compiles=2)
def test_batches_of_changing_length(wrap):
    model = language_model()
    optimizer = optim.SGD(model.parameters(), 0.1)

    @wrap
    def step(tokens):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return [step(torch.randint(20, (2, length))) for length in (5, 7, 12, 4, 33)], dict(model.state_dict())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora(checkpointing):
    def scenario(wrap):
        base = language_model()
        if checkpointing:
            base.gradient_checkpointing_enable()
        config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(base, config).train()
        optimizer = optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.1)
        run, losses = wrap(model), []
        for _ in range(3):
            tokens = torch.randint(20, (2, 6))
            losses.append(run(tokens, labels=tokens, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
            weights = peft.get_peft_model_state_dict(model)
            peft.set_peft_model_state_dict(model, {name: w + torch.randn_like(w) for name, w in weights.items()})
        return losses, dict(model.state_dict())

    compare(scenario, most_compiles=1)


@pytest.mark.sweep
def test_trainer(tmp_path):
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    eager = transformers.BertForSequenceClassification(config)
    compiled = torchwick.compile(copy.deepcopy(eager), fullgraph=True)
    rows = [{"input_ids": torch.randint(20, (6,)), "labels": row % 2, "unused": "text"} for row in range(16)]

    def train(model, folder):
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=1e-2,
            logging_steps=1,
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        trainer.save_model(folder)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        saved = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        return torch.tensor([*losses, trainer.evaluate()["eval_loss"]]), saved.classifier.weight

    torch.testing.assert_close(train(compiled, tmp_path / "compiled"), train(eager, tmp_path / "eager"))
    stats = torchwick.stats(compiled)
    assert (
        0 < stats.compiles <= 3 and not stats.eager_calls and not stats.fallbacks
    )  # its first call changes its config
