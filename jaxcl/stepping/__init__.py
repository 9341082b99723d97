"""One learner outside the engine, fed by hand."""
