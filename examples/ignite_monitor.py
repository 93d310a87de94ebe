"""An integration for PyTorch Ignite, made of public names alone. Run it to see it at work."""

import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer

from trainvitals import Agent


def attach(agent: Agent, engine: Engine, stage: str = "train") -> None:
    """Records an engine's batches. An evaluator may run inside a trainer's handlers."""
    recorder = agent.recorder

    def epoch_started() -> None:
        recorder.begin_loop(stage, epoch=engine.state.epoch - 1 if stage == "train" else None)
        recorder.describe_loader(engine.state.dataloader, stage)

    def batch_completed() -> None:
        recorder.end_batch()
        if stage == "train":
            recorder.log({"loss": engine.state.output})

    handlers = {
        Events.EPOCH_STARTED: epoch_started,
        Events.GET_BATCH_STARTED: lambda: recorder.begin("data_wait", stage),
        Events.GET_BATCH_COMPLETED: lambda: recorder.end("data_wait"),
        Events.ITERATION_STARTED: lambda: recorder.begin_batch(engine.state.batch, stage=stage),
        Events.ITERATION_COMPLETED: batch_completed,
        Events.EPOCH_COMPLETED: lambda: recorder.end_loop(stage),
    }
    for event, handler in handlers.items():
        engine.add_event_handler(event, handler)


def main() -> None:
    inputs = torch.randn(512, 8)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = torch.utils.data.DataLoader(data, batch_size=16)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters())
    trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
    evaluator = create_supervised_evaluator(model)

    with Agent(dir="runs/ignite") as agent:
        agent.recorder.watch(model, [optimizer])
        attach(agent, trainer)
        attach(agent, evaluator, "val")
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader))
        trainer.run(loader, max_epochs=2)


if __name__ == "__main__":
    main()
