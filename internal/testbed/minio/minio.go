// Package minio runs a MinIO server on loopback, for tests and benchmarks.
package minio

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
)

const (
	// User is the name of the server's one access key.
	User   = "coppice"
	region = "us-east-1"

	startTime = 2 * time.Minute
)

// Server is a running MinIO.
type Server struct {
	URL, Password string
	// Client has all rights.
	Client *s3.Client

	dir     string
	process *exec.Cmd
}

// Start runs the MinIO that `make test-deps` has installed, until Close.
func Start() (*Server, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	address := listener.Addr().String()
	s := &Server{URL: "http://" + address, Password: rand.Text()}
	// /tmp is often held in memory.
	s.dir, err = os.MkdirTemp("/var/tmp", "coppice-minio-")
	if err := errors.Join(err, listener.Close()); err != nil {
		return nil, err
	}
	_, source, _, _ := runtime.Caller(0)
	s.process = exec.Command(filepath.Join(filepath.Dir(source), "..", "..", "..", ".tools", "minio"), "server", "--quiet", "--address", address, filepath.Join(s.dir, "data"))
	s.process.Env = []string{
		"HOME=" + s.dir, "MINIO_ROOT_USER=" + User, "MINIO_ROOT_PASSWORD=" + s.Password,
		"MINIO_UPDATE=off", "MINIO_BROWSER=off", "MINIO_CALLHOME_ENABLE=off", "MINIO_SCANNER_SPEED=slowest",
	}
	s.process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := s.process.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("%w: run `make test-deps` first", err), os.RemoveAll(s.dir))
	}
	s.Client = s3.New(s3.Options{
		Region: region, BaseEndpoint: &s.URL, UsePathStyle: true, RetryMaxAttempts: 1,
		Credentials: credentials.NewStaticCredentialsProvider(User, s.Password, ""),
	})
	for deadline := time.Now().Add(startTime); ; time.Sleep(50 * time.Millisecond) {
		if _, err = s.Client.ListBuckets(context.Background(), nil); err == nil {
			return s, nil
		} else if time.Now().After(deadline) {
			return nil, errors.Join(fmt.Errorf("MinIO did not start: %w", err), s.Close())
		}
	}
}

// NewBucket creates a bucket, and returns settings for the storage plugin "s3". They stop the SDK
// from using the instance metadata service or the user's AWS files.
func (s *Server) NewBucket() (map[string]any, error) {
	name := strings.ToLower(rand.Text())
	_, err := s.Client.CreateBucket(context.Background(), &s3.CreateBucketInput{Bucket: &name})
	return map[string]any{
		"bucket": name, "endpoint": s.URL, "region": region, "access_key_id": User, "secret_access_key": s.Password,
		"env": map[string]string{"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull},
	}, err
}

// Objects returns the sizes of a bucket's objects, by key.
func (s *Server) Objects(bucket, prefix string) (map[string]int64, error) {
	sizes := map[string]int64{}
	for pages := s3.NewListObjectsV2Paginator(s.Client, &s3.ListObjectsV2Input{Bucket: &bucket, Prefix: &prefix}); pages.HasMorePages(); {
		page, err := pages.NextPage(context.Background())
		if err != nil {
			return nil, err
		}
		for _, object := range page.Contents {
			sizes[*object.Key] = *object.Size
		}
	}
	return sizes, nil
}

// Close stops the server and removes its data.
func (s *Server) Close() error {
	_ = s.process.Process.Kill()
	_ = s.process.Wait()
	return os.RemoveAll(s.dir)
}
