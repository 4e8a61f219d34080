// Command mcpclient is an agent's MCP client, for tests to run in a sandbox. It takes a
// URL and then pairs of a tool and a path, and prints a line for each call's result.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

func main() {
	ctx := context.Background()
	session, err := mcp.NewClient(&mcp.Implementation{Name: "agent"}, nil).Connect(ctx, &mcp.StreamableClientTransport{Endpoint: os.Args[1]}, nil)
	if err != nil {
		log.Fatal(err)
	}
	for call := range slices.Chunk(os.Args[2:], 2) {
		result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: call[0], Arguments: map[string]any{"path": call[1]}})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("error=%t %s\n", result.IsError, result.Content[0].(*mcp.TextContent).Text)
	}
	_ = session.Close()
}
