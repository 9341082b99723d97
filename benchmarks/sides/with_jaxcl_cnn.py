"""jaxcl's side for a CNN whose channels are `job.hidden`: one untested pass of SGD, cold and then warm."""

from job import Job, Timing, now, peak_bytes

import jaxcl


def main() -> None:
    job = Job.from_arguments()
    dataset = jaxcl.Data(source=job.data).load()

    def timed(seeds: range) -> tuple[float, float]:
        start = now()
        results = jaxcl.run(
            data=dataset,
            scenarios={"shuffled": jaxcl.Scenario(jaxcl.NewInstances(), tasks=job.tasks)},
            methods={"finetune": jaxcl.Finetune()},
            model=jaxcl.CNN(channels=tuple(job.hidden)),
            train=jaxcl.Train(learning_rate=job.learning_rate, batch_size=job.batch),
            evaluation=jaxcl.Evaluation(rows=0),
            seeds=seeds,
            progress=False,
        )
        return now() - start, results.runs["online_accuracy"].mean()

    cold, _ = timed(range(job.seeds, 2 * job.seeds))
    finished_at = now()
    warm, accuracy = timed(range(job.seeds))
    Timing(warm / job.seeds, max(cold - warm, 0), finished_at, peak_bytes(), accuracy).report()


if __name__ == "__main__":
    main()
