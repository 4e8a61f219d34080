package main

import (
	"context"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/secretsmanager"
	"github.com/aws/aws-sdk-go-v2/service/secretsmanager/types"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

const (
	// maxListed is the most that Secrets Manager lists at once.
	maxListed = 100
	// consistencyTimeout is how long a write waits until it can be read back. That may never
	// happen, if another write follows.
	consistencyTimeout = 2 * time.Second
)

func (v *awsVault) secretID(name string) *string {
	return aws.String(v.Prefix + "/" + name)
}

func (v *awsVault) PutSecret(ctx context.Context, req *vaultv1.PutSecretRequest) (*vaultv1.PutSecretResponse, error) {
	if err := vault.CheckSecretName(req.GetName()); err != nil {
		return nil, err
	}
	if err := vault.CheckSize(req.GetValue(), vault.MaxSecretSize); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	id := v.secretID(req.GetName())
	var version string
	var err error
	pollUntil(ctx, func() bool {
		version, err = v.write(ctx, id, req.GetValue())
		if errorCode(err) != invalidRequest {
			return errorCode(err) != secretExists
		}
		// A deleted secret keeps its name until AWS purges it in the background.
		arn, deleted := v.deleted(ctx, id)
		if arn != nil {
			_ = v.purge(ctx, arn)
		}
		return !deleted
	})
	if err != nil {
		return nil, toStatus(err)
	}
	v.waitForVersion(ctx, req.GetName(), version)
	return &vaultv1.PutSecretResponse{Version: version}, nil
}

func (v *awsVault) write(ctx context.Context, id *string, value []byte) (version string, err error) {
	put, err := v.secrets.PutSecretValue(ctx, &secretsmanager.PutSecretValueInput{SecretId: id, SecretBinary: value})
	if err == nil {
		return aws.ToString(put.VersionId), nil
	}
	if errorCode(err) != secretNotFound {
		return "", err
	}
	input := &secretsmanager.CreateSecretInput{Name: id, SecretBinary: value}
	if v.SecretsKMSKey != "" {
		input.KmsKeyId = &v.SecretsKMSKey
	}
	created, err := v.secrets.CreateSecret(ctx, input)
	if err != nil {
		return "", err
	}
	return aws.ToString(created.VersionId), nil
}

// deleted reports whether a secret is gone or marked for deletion, which has no error code of its
// own. It returns the ARN only for a marked secret.
func (v *awsVault) deleted(ctx context.Context, id *string) (arn *string, deleted bool) {
	described, err := v.secrets.DescribeSecret(ctx, &secretsmanager.DescribeSecretInput{SecretId: id})
	if err != nil || described.DeletedDate == nil {
		return nil, errorCode(err) == secretNotFound
	}
	return described.ARN, true
}

func (v *awsVault) purge(ctx context.Context, id *string) error {
	_, err := v.secrets.DeleteSecret(ctx, &secretsmanager.DeleteSecretInput{SecretId: id, ForceDeleteWithoutRecovery: aws.Bool(true)})
	return err
}

// waitForVersion waits until a read shows that version, or no secret if it is empty,
// since Secrets Manager is only eventually consistent.
func (v *awsVault) waitForVersion(ctx context.Context, name, version string) {
	ctx, cancel := context.WithTimeout(ctx, consistencyTimeout)
	defer cancel()
	pollUntil(ctx, func() bool {
		got, err := v.GetSecret(ctx, &vaultv1.GetSecretRequest{Name: name})
		return got.GetVersion() == version || status.Code(err) == codes.Unavailable
	})
}

func (v *awsVault) GetSecret(ctx context.Context, req *vaultv1.GetSecretRequest) (*vaultv1.GetSecretResponse, error) {
	if err := vault.CheckSecretName(req.GetName()); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	id := v.secretID(req.GetName())
	got, err := v.secrets.GetSecretValue(ctx, &secretsmanager.GetSecretValueInput{SecretId: id})
	gone := errorCode(err) == secretNotFound
	if errorCode(err) == invalidRequest {
		_, gone = v.deleted(ctx, id)
	}
	if gone {
		return nil, status.Errorf(codes.NotFound, "there is no secret %s", req.GetName())
	}
	if err != nil {
		return nil, toStatus(err)
	}
	value := got.SecretBinary
	if got.SecretString != nil {
		// The AWS console writes only text.
		value = []byte(*got.SecretString)
	}
	if len(value) == 0 {
		return nil, status.Error(codes.Unavailable, "the answer of AWS Secrets Manager has no value: check endpoint")
	}
	return &vaultv1.GetSecretResponse{Value: value, Version: aws.ToString(got.VersionId)}, nil
}

func (v *awsVault) DeleteSecret(ctx context.Context, req *vaultv1.DeleteSecretRequest) (*vaultv1.DeleteSecretResponse, error) {
	if err := vault.CheckSecretName(req.GetName()); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := v.purge(ctx, v.secretID(req.GetName())); err != nil && errorCode(err) != secretNotFound {
		return nil, toStatus(err)
	}
	v.waitForVersion(ctx, req.GetName(), "")
	return &vaultv1.DeleteSecretResponse{}, nil
}

func (v *awsVault) ListSecrets(ctx context.Context, req *vaultv1.ListSecretsRequest) (*vaultv1.ListSecretsResponse, error) {
	page := &vaultv1.ListSecretsResponse{}
	// AWS refuses a filter with odd characters, which no name would match anyway.
	if prefix := req.GetPrefix(); vault.CheckSecretName(prefix) != nil && vault.CheckSecretName(prefix+"x") != nil {
		return page, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	input := &secretsmanager.ListSecretsInput{
		Filters:    []types.Filter{{Key: types.FilterNameStringTypeName, Values: []string{*v.secretID(req.GetPrefix())}}},
		MaxResults: aws.Int32(maxListed),
	}
	if size := req.GetPageSize(); size > 0 && size < maxListed {
		input.MaxResults = aws.Int32(int32(size))
	}
	if req.GetPageToken() != "" {
		input.NextToken = aws.String(req.GetPageToken())
	}
	listed, err := v.secrets.ListSecrets(ctx, input)
	if errorCode(err) == invalidNextToken {
		return nil, status.Error(codes.InvalidArgument, "the page token is not valid: list again from the start")
	}
	if err != nil {
		return nil, toStatus(err)
	}
	for _, secret := range listed.SecretList {
		name, ours := strings.CutPrefix(aws.ToString(secret.Name), v.Prefix+"/")
		if ours && strings.HasPrefix(name, req.GetPrefix()) && vault.CheckSecretName(name) == nil {
			page.Names = append(page.Names, name)
		}
	}
	page.NextPageToken = aws.ToString(listed.NextToken)
	return page, nil
}
