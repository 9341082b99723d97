"""jaxcl's side: a whole `jaxcl.run` call on a loaded dataset, cold and then warm."""

from job import Job, Timing, now, peak_bytes

import jaxcl


def main() -> None:
    job = Job.from_arguments()
    dataset = jaxcl.Data(source=job.data).load()

    def timed(seeds: range) -> tuple[float, float]:
        start = now()
        results = jaxcl.run(
            data=dataset,
            scenarios={
                "split": jaxcl.Scenario(jaxcl.ClassIncremental(class_order="sorted"), tasks=job.tasks)
            },
            methods={"replay": jaxcl.Replay(capacity=job.capacity)},
            model=jaxcl.MLP(hidden=tuple(job.hidden)),
            train=jaxcl.Train(learning_rate=job.learning_rate, batch_size=job.batch),
            seeds=seeds,
            progress=False,
        )
        return now() - start, results.runs["pooled_accuracy"].mean()

    cold, accuracy = timed(range(job.seeds))
    finished_at = now()
    warm, _ = timed(range(job.seeds, 2 * job.seeds))
    Timing(warm / job.seeds, max(cold - warm, 0), finished_at, peak_bytes(), accuracy).report()


if __name__ == "__main__":
    main()
