"""The protocols of learners and strategies, the gradient learner, and the parts that methods share."""
