"""One module for each way of training a job. Each offers `train(job, **options) -> Result`."""
