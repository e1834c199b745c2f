"""The words that the other folders share: Source, Draft, Step, Runner, Inputs and Results."""
