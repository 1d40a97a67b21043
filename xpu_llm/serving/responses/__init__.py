"""OpenAI's Responses API, without stored state, as a translation onto chat."""
