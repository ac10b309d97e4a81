"""Recording a step, running it again, and finding the op and the samples behind a fault."""
