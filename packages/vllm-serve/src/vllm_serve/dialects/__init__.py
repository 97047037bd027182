"""The wire formats that the server speaks, with a folder for each.

A dialect reads its request into a `Conversation` and into `Settings`, both of which remember the
client's name for each piece. It writes its reply from the events that come back.

    request -> Conversation, Settings -> GenerationReply -> engine -> ReplyEvent -> response

fields.py, reading.py    the fields that all requests share, and help in reading the others
tools.py                 tools of any kind as functions, and which of them may be called
reply.py                 from a conversation or prompts to the engine's requests, and usage
events.py, blocks.py     what the model wrote as events, and those grouped into content blocks
custom_calls.py          the free text of a call to a custom tool
carried.py               reasoning in the opaque fields that clients send back
openai/                  chat, completions and embeddings
responses/               OpenAI's /v1/responses
audio/                   OpenAI's /v1/audio/transcriptions and /v1/audio/translations
messages/                Anthropic's /v1/messages
"""
