// Command demo is a tour of Coppice on a throwaway stack.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/e2e/tour"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "\nThe tour failed:", err)
		os.Exit(1)
	}
	fmt.Println("\nAll of that was real, and is gone again. For a stack of your own: sudo bin/coppice up")
}

func run(ctx context.Context) error {
	s, err := stack.New(stack.Options{})
	if err != nil {
		return err
	}
	return errors.Join(tour.OnOneMachine(ctx, s), s.Close())
}
