// This program forks a session, and shows that the two go their own ways.
//
//	go run ./examples/go
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	c, err := client.FromEnvironment()
	if err != nil {
		return err
	}
	defer c.Close()
	remove := func(id string) { _, _ = c.Sessions.DeleteSession(ctx, &coppicev1.DeleteSessionRequest{Session: id}) }
	// count adds a line to a file, and prints how many that has.
	count := func(who, id string) error {
		fmt.Print(who, ": ")
		_, err := c.Run(ctx, id, &coppicev1.Command{Args: []string{"sh", "-c", "echo >>lines; wc -l <lines"}}, client.Streams{Stdout: os.Stdout})
		return err
	}

	created, err := c.Sessions.CreateSession(ctx, &coppicev1.CreateSessionRequest{})
	if err != nil {
		return err
	}
	parent := created.GetSession().GetId()
	defer remove(parent)
	if err := count("parent", parent); err != nil {
		return err
	}

	forked, err := c.Sessions.ForkSession(ctx, &coppicev1.ForkSessionRequest{Session: parent})
	if err != nil {
		return err
	}
	fork := forked.GetSessions()[0].GetId()
	defer remove(fork)
	return count("fork", fork)
}
