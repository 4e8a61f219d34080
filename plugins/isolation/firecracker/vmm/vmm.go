// Package vmm is a client for one Firecracker process's API. It uses the SDK's generated client,
// because the SDK's Machine would tie a VM's life to this process, and its Client times out after
// half a second.
package vmm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/firecracker-microvm/firecracker-go-sdk/client"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"github.com/go-openapi/runtime"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"
)

// maxReply limits what is read from a Firecracker, which its guest may have compromised.
const maxReply = 64 << 10

// State is a virtual machine's state, as Firecracker spells it.
type State string

// The states.
const (
	NotStarted State = "Not started"
	Running    State = "Running"
	Paused     State = "Paused"
)

// Client calls one Firecracker. Paths in its calls are those of the jail.
type Client struct {
	transport *openapi.Runtime
	api       operations.ClientIface
}

// New returns a client that dials for each call, since Firecracker takes only a
// few connections.
func New(dial func(context.Context) (net.Conn, error)) *Client {
	transport := openapi.New(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes)
	transport.Transport = &http.Transport{
		DisableKeepAlives:  true,
		DisableCompression: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := dial(ctx)
			if err != nil {
				return nil, err
			}
			return boundedConn{conn, io.LimitReader(conn, maxReply)}, nil
		},
	}
	return &Client{transport: transport, api: client.New(transport, strfmt.Default).Operations}
}

type boundedConn struct {
	net.Conn
	replies io.Reader
}

func (c boundedConn) Read(p []byte) (int, error) { return c.replies.Read(p) }

// State asks for the machine's state.
func (c *Client) State(ctx context.Context) (State, error) {
	reply, err := c.api.DescribeInstance(operations.NewDescribeInstanceParamsWithContext(ctx))
	if err != nil {
		return "", err
	}
	if reply.Payload.State == nil {
		return "", errors.New("the reply from Firecracker has no state")
	}
	return State(*reply.Payload.State), nil
}

// Run boots or resumes the machine, unless it is running.
func (c *Client) Run(ctx context.Context) error {
	state, err := c.State(ctx)
	switch {
	case err != nil || state == Running:
		return err
	case state == Paused:
		return c.setState(ctx, models.VMStateResumed)
	}
	_, err = c.api.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).
		WithInfo(&models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}))
	return err
}

// Pause pauses the machine, unless it is paused.
func (c *Client) Pause(ctx context.Context) error {
	if state, err := c.State(ctx); err != nil || state == Paused {
		return err
	}
	return c.setState(ctx, models.VMStatePaused)
}

func (c *Client) setState(ctx context.Context, state string) error {
	_, err := c.api.PatchVM(operations.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return err
}

// put sends a body that has fields newer than the SDK.
func (c *Client) put(ctx context.Context, path string, body any) error {
	_, err := c.transport.SubmitContext(ctx, &runtime.ClientOperation{
		Method: http.MethodPut, PathPattern: path, Schemes: client.DefaultSchemes,
		ConsumesMediaTypes: []string{runtime.JSONMime}, ProducesMediaTypes: []string{runtime.JSONMime},
		Params: runtime.ClientRequestWriterFunc(func(request runtime.ClientRequest, _ strfmt.Registry) error {
			// As in the generated calls, only the context limits the time.
			return errors.Join(request.SetTimeout(0), request.SetBodyParam(body))
		}),
		Reader: runtime.ClientResponseReaderFunc(func(reply runtime.ClientResponse, consumer runtime.Consumer) (any, error) {
			if reply.Code() == http.StatusNoContent {
				return nil, nil
			}
			var fault models.Error
			err := consumer.Consume(reply.Body(), &fault)
			return nil, errors.Join(fmt.Errorf("PUT %s: %d %s", path, reply.Code(), fault.FaultMessage), err)
		}),
	})
	return err
}
