"""Stores and reads objects with awkward keys, and prints what the server made of each."""
import sys
from urllib.request import urlopen

import botocore.config
import botocore.exceptions
import botocore.session

endpoint, user, password, bucket, *keys = sys.argv[1:]
s3 = botocore.session.Session().create_client(
    "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=user, aws_secret_access_key=password,
    config=botocore.config.Config(signature_version="s3v4", s3={"addressing_style": "path"}, retries={"max_attempts": 0}),
)
for key in keys:
    at, body = {"Bucket": bucket, "Key": key}, key.encode() * 1000
    try:
        s3.put_object(**at, Body=body, Metadata={"colour": "green"})
        got = s3.get_object(**at)
        assert got["Body"].read() == body
        assert urlopen(s3.generate_presigned_url("get_object", at)).read() == body
        s3.delete_object(**at)
        print(key, got["Metadata"])
    except botocore.exceptions.ClientError as error:
        print(key, error.response["Error"]["Code"])
