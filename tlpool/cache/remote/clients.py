"""obstore's client for each kind of remote. It is told all: the server lacks its clients' variables."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import GCSStore, HTTPStore, LocalStore, S3Store

from tlpool.cache.remote.settings import RemoteSettings

StoreClient = S3Store | GCSStore | HTTPStore | LocalStore

_S3_CREDENTIALS = (
    "aws_access_key_id",
    "aws_web_identity_token_file",
    "aws_container_credentials_relative_uri",
    "aws_container_credentials_full_uri",
    "aws_skip_signature",
)
# obstore refuses a name that it does not know, such as AWS_PROFILE.
_OPTIONS = {
    *_S3_CREDENTIALS,
    *"""aws_secret_access_key aws_session_token aws_token aws_region aws_default_region aws_role_arn
    aws_role_session_name aws_sts_endpoint aws_container_authorization_token_file aws_metadata_endpoint
    aws_imdsv1_fallback aws_endpoint aws_endpoint_url aws_endpoint_url_s3 aws_virtual_hosted_style_request
    aws_s3_express aws_request_payer aws_checksum_algorithm aws_unsigned_payload aws_conditional_put
    aws_disable_tagging aws_disable_bulk_delete aws_server_side_encryption aws_sse_kms_key_id
    aws_sse_bucket_key_enabled aws_sse_customer_key_base64 google_service_account google_service_account_path
    google_service_account_key google_application_credentials google_bearer_token google_base_url
    google_skip_signature""".split(),  # noqa: SIM905
}
_SYNONYMS = {  # obstore also refuses two names for one option. The first counts
    "aws_endpoint_url": "aws_endpoint",
    "aws_session_token": "aws_token",
    "google_service_account": "google_service_account_path",
}
_RETRIES = 5


def connect(settings: RemoteSettings) -> StoreClient:
    if not settings.scheme:
        return LocalStore(settings.url, mkdir=not settings.read_only)
    variables = {name.lower(): value for name, value in settings.variables}
    config: Any = {name: value for name, value in variables.items() if name in _OPTIONS}
    for name in _SYNONYMS.keys() & config.keys():
        config.pop(_SYNONYMS[name], None)
    limit = timedelta(seconds=settings.seconds)
    options: Any = {
        "client_options": {"timeout": limit, "connect_timeout": limit, **_route(settings, variables)},
        "retry_config": {
            "max_retries": _RETRIES,
            "retry_timeout": limit / 2,
            "backoff": {"init_backoff": limit / 100, "max_backoff": limit / 10},
        },
    }
    if settings.is_web:
        return HTTPStore(settings.url, **options)
    bucket, _, prefix = settings.url.partition("://")[2].partition("/")
    if settings.scheme == "gs":
        return GCSStore(bucket, prefix=prefix or None, config=config, **options)
    # obstore would ask the instance's metadata service, whatever this variable says.
    if variables.get("aws_ec2_metadata_disabled", "").lower() == "true" and config.keys().isdisjoint(
        _S3_CREDENTIALS
    ):
        raise ValueError("there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return S3Store(bucket, prefix=prefix or None, config=config, **options)


def _route(settings: RemoteSettings, variables: dict[str, str]) -> dict[str, object]:
    is_plain = (settings.endpoint or settings.url).lower().startswith("http://")
    route: dict[str, object] = {"allow_http": is_plain}
    if proxy := variables.get("http_proxy" if is_plain else "https_proxy") or variables.get("all_proxy"):
        route["proxy_url"] = proxy
        if "no_proxy" in variables:
            route["proxy_excludes"] = variables["no_proxy"]
    if os.path.isfile(authority := variables.get("ssl_cert_file", "")):
        route["root_certificate"] = Path(authority).read_bytes()
    return route
