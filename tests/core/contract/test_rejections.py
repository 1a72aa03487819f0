"""Messages are the vendors' own, inside what each back end puts around them."""

import pytest

from airflow_provider_llm._core.contract.results import about_the_row

INVALID, BEDROCK, GOOGLE = "invalid_request_error", "ValidationException", "INVALID_ARGUMENT"
CONTEXT = "This model's maximum context length is 8192 tokens. However, "

THE_ROWS_OWN = [
    ("context_length_exceeded", CONTEXT + "your messages resulted in 9000 tokens."),
    (INVALID, CONTEXT + "you requested 9000 tokens (9000 in your prompt; 0 for the completion)."),
    ("string_above_max_length", "Invalid 'messages[0].content': string too long. Expected a string with maximum"),
    ("image_parse_error", "You uploaded an unsupported image. Please make sure your image is valid."),
    ("content_filter", "The response was filtered due to the prompt triggering Azure OpenAI's content management"),
    ("ResponsibleAIPolicyViolation", None),
    (INVALID, "HTTP 400 invalid_request_error: prompt is too long: 210000 tokens > 200000 maximum"),
    (INVALID, "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum: 7340032 bytes > 5242880 bytes"),
    (INVALID, "Could not process image"),
    (INVALID, "messages.0.content.0.pdf.source.base64.data: The PDF specified was not valid."),
    ("request_too_large", "Request exceeds the maximum allowed number of bytes."),
    (BEDROCK, "Converse: ValidationException: Input is too long for requested model."),
    ("400", "Malformed input request: expected maxLength: 42000, actual: 46735, please reformat your input"),
    (BEDROCK, "400 Bad Request: Too many input tokens. Max input tokens: 8192, request input token count: 9000"),
    (BEDROCK, "InvokeModel: ValidationException: 400 Bad Request: Image exceeds max pixels allowed."),
    (GOOGLE, "The input token count (1200293) exceeds the maximum number of tokens allowed (1048576)."),
    ("3", "Unable to submit request because the input token count is 1251952 but model only supports up to 1048576."),
    (GOOGLE, "Unable to process input image. Please retry or report in"),
    (GOOGLE, "Request payload size exceeds the limit: 20971520 bytes."),
    ("BadRequestError", "The decoder prompt (length 5000) is longer than the maximum model length of 4096."),
    ("Validation", "Input validation error: `inputs` must have less than 512 tokens. Given: 565"),
    ("exceed_context_size_error", "the request exceeds the available context size, try increasing it"),
    ("413", "gRPC RESOURCE_EXHAUSTED: Received message larger than max (5000000 vs. 4194304)"),
    ("PayloadTooLarge", "HTTP 413 PayloadTooLarge: no reason given"),
    ("too_large", "The request is larger than the 10,000,000 bytes that OCI takes."),
    ("prompt_too_long", "The prompt is longer than the model's context of 512 tokens."),
]
NOT_SURELY = [
    (None, None),
    ("400", "The service gave no reason."),
    (INVALID, "You have reached your specified API usage limits. You will regain access on 2027-01-01 at 00:00 UTC."),
    (INVALID, "Your credit balance is too low to access the Anthropic API."),
    ("billing_hard_limit_reached", "Billing hard limit has been reached"),
    ("insufficient_quota", "You exceeded your current quota, please check your plan and billing details."),
    ("413", "HTTP 413: Request too large for model `llama` on tokens per minute (TPM): Limit 6000, Requested 9000"),
    ("413", "HTTP 413 Validation: batch size 64 > maximum allowed batch size 32"),
    (BEDROCK, "Converse: ValidationException: Operation not allowed"),
    ("ThrottlingException", "Too many tokens, please wait before trying again."),
    (BEDROCK, "The maximum tokens you requested exceeds the model limit of 2048."),
    (BEDROCK, "Malformed input request: #: extraneous key [top_k] is not permitted"),
    ("unsupported_value", "Unsupported value: 'temperature' does not support 0 with this model."),
    ("string_above_max_length", "Invalid 'user': string too long. Expected a string with maximum length 64"),
    ("context_length_exceeded", CONTEXT + "you requested 9100 tokens (100 in the messages, 9000 in the completion)."),
    ("BadRequestError", CONTEXT + "you requested 9000 output tokens and your prompt contains 10 input tokens"),
    (INVALID, "input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000"),
    ("validation", "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 1024."),
    ("invalid_image_url", "Timeout while downloading https://example.com/a.png."),
    ("FAILED_PRECONDITION", "User location is not supported for the API use."),
    (GOOGLE, "Request contains an invalid argument."),
    ("model_error", "CUDA out of memory."),
]


@pytest.mark.parametrize(("code", "message"), THE_ROWS_OWN)
def test_a_rows_own_fault_is_recognised(code, message):
    assert about_the_row(code, message)


@pytest.mark.parametrize(("code", "message"), NOT_SURELY)
def test_anything_else_is_left_to_a_later_run(code, message):
    assert not about_the_row(code, message)
