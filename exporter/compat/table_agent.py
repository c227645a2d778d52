"""Released names of the agent."""

NAMES = {
    "agent.run": {"AgentOptions": "agent.startup:AgentOptions", "run_agent": "agent.startup:run_agent"},
    "agent.status": {
        "Report": "agent.inspection:AgentReport",
        "status_document": "agent.inspection:status_document",
    },
}
